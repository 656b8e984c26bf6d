"""Every failure that we expect. The text of each is meant for the user."""


class GlidewayError(Exception):
    """The base of all expected errors. Its text names the cause and, if known, the fix."""


class ConfigError(GlidewayError):
    """A setting, or a file that a setting names, is wrong."""


class SettingError(ConfigError):
    """One setting is wrong. `key` is its dotted name, and `problem` says what is wrong with it."""

    def __init__(self, where: str, key: str, problem: str) -> None:
        super().__init__(f"{where}: {problem}")
        self.key, self.problem = key, problem


class StateError(GlidewayError):
    """A state folder is damaged, full or from a later release."""


class BusyError(StateError):
    """Another process has locked the state folder."""


class SchedulerError(GlidewayError):
    """The batch system gave no usable answer, so its state is unknown."""


class RejectedError(SchedulerError):
    """The batch system refused a submission, so nothing was queued.

    After any other error, a job may have been queued.
    """


class LinkError(GlidewayError):
    """The server was not reached, or did not answer."""


class RpcError(GlidewayError):
    """The server answered with a JSON-RPC error."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class SinkError(GlidewayError):
    """A metrics service did not take what we sent."""
