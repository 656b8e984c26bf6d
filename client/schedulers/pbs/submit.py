"""Builds the qsub command and the job script, and lists what qsub may answer."""

import contextlib
import getopt
import re
import shlex
from dataclasses import dataclass

from glideway.client.glidein_settings import Kind
from glideway.client.schedulers.command import forbidden_option
from glideway.client.schedulers.launch import Launch
from glideway.client.schedulers.pbs.jobs import name_for
from glideway.common.errors import RejectedError

_PLAIN_PATH = re.compile(r"[\w./+=%~-]+", re.ASCII)
# Errors that PBS gives only before a job exists. After any other, the job may have been queued.
REFUSAL = re.compile(
    r"unknown (queue|resource)|queue is not enabled|no default queue|access to queue is denied"
    r"|job (violates|exceeds) queue|would exceed|maximum number of jobs|bad [ug]id|invalid account"
    r"|illegal (-\w value|attribute or resource value)|invalid option|directive error|usage: qsub"
    r"|unauthorized request|rejected by all possible destinations|cannot be used with"
    r"|cannot locate feasible nodes|administratively rejected|queue does not allow"
    r"|limit exceeds allowable|access from host not allowed|invalid job dependency"
    r"|undefined attribute|acl (rejected|is not satisfied)",
    re.IGNORECASE,
)
DOUBT = re.compile(r"time(d )?out|connect|socket|end of file|premature end", re.IGNORECASE)

# PBS's qsub exits with the low byte of the server's error. These are the errors, from pbs_error.h,
# with which the server turns a new job down. Their text varies, and a hook writes its own.
_PBS_REFUSALS = {
    *(15002, 15003, 15014, 15032, 15035, 15054, 15089, 15144),  # a bad attribute or resource
    *(15108, 15109, 15110, 15111, 15116, 15155, 15162, 15163, 15180),  # a bad select or walltime
    *(15007, 15008, 15022, 15023, 15045, 15049),  # a user, host, group or account without access
    *(15018, 15021, 15037, 15039),  # no queue takes it
    *(15036, 15046, 15048, 15142, 15143, 15173, 15175),  # it is over a limit
    15136,  # a hook rejected it, or failed
}
PBS_REFUSAL_CODES = frozenset(error % 256 for error in _PBS_REFUSALS)


@dataclass(frozen=True)
class Qsub:
    """The qsub of one product: the options that it takes, and how to ask it for a size."""

    size: tuple[str, ...]  # templates of directives
    options: str  # every option that it takes, in getopt's notation
    forbidden: str  # options that add jobs, or hide a job, its id, its log or our directives
    flags: tuple[str, ...] = ()

    def script(self, launch: Launch) -> str:
        """Returns the job script. Raises RejectedError for a directive that would lose glideins."""
        directives = launch.directives(self.size)
        self._directed(directives)
        # LC_ALL was set for qsub only. As the first command, `unset` also ends the directives.
        return "\n".join(["#!/bin/bash", *directives, "unset LC_ALL", launch.body])

    def command(self, launch: Launch) -> list[str]:
        """Returns the qsub command. The site's options are left out where we set the same."""
        if launch.count != 1:
            raise RejectedError("qsub queues one glidein a call")
        options, operands = self._parse(launch.kind.submit_arguments, "submit_arguments")
        if operands:
            raise RejectedError(
                f"qsub would run {operands[0]!r} in place of the glidein's script; "
                "remove it from `submit_arguments`"
            )
        if launch.queue and "-q" not in dict(options):
            options += self._parse(["-q", launch.queue], "queue")[0]
        log = _log_path(launch)
        ours = {"-N": name_for(launch.tag), "-S": "/bin/bash", "-r": "n"}
        ours |= {"-c": "n"}  # else qhold may checkpoint and requeue a glidein that just started
        ours |= {"-j": "oe", "-k": "n", "-o": log, "-e": log}
        pairs = [*(pair for pair in options if pair[0] not in ours), *ours.items()]
        return ["qsub", *self.flags, *(word for pair in pairs for word in self._spell(*pair))]

    def site_options(self, kind: Kind, queue: str) -> list[tuple[str, str]]:
        """Returns the options that a kind's settings give to qsub. A later one wins."""
        options = [("-q", queue)] if queue else []
        with contextlib.suppress(RejectedError):  # submitting will report it
            options[:0] = self._directed([*(kind.size_directives or ()), *kind.directives])
            options += self._parse(kind.submit_arguments, "submit_arguments")[0]
        return options

    def _directed(self, directives: list[str]) -> list[tuple[str, str]]:
        lines = map(str.lstrip, "\n".join(directives).splitlines())
        words = (_words(line.removeprefix("#PBS")) for line in lines if line.startswith("#PBS"))
        return [option for each in words for option in self._parse(each, "directives")[0]]

    def _spell(self, option: str, value: str) -> list[str]:
        return [option, value] if f"{option[1]}:" in self.options else [option]

    def _parse(self, words: list[str], setting: str) -> tuple[list[tuple[str, str]], list[str]]:
        try:
            options, operands = getopt.gnu_getopt(words, self.options)
        except getopt.GetoptError as error:
            raise RejectedError(
                f"qsub would not accept `{setting}` ({error}); fix that setting"
            ) from None
        for option, value in options:
            elsewhere = option == "-q" and "@" in value
            waits = option == "-W" and re.search(r"(?i)\b(block|interactive)=[ty1]", value)
            if option[1] in self.forbidden or elsewhere or waits:
                given = f"{option} {value}".strip()
                raise forbidden_option(given, setting)
        return options, operands


def _words(directive: str) -> list[str]:
    try:
        return shlex.split(re.sub(r"""\s#[^"']*$""", "", directive))
    except ValueError:
        raise RejectedError("a line of `directives` has a quote that is not closed") from None


def _log_path(launch: Launch) -> str:
    path = f"{launch.log_dir.absolute()}/{launch.tag}.job.log"
    if not _PLAIN_PATH.fullmatch(path):  # a colon names a host, and scp copies the file
        raise RejectedError(
            "PBS can log only to a path of letters, digits and ./_-+=%~; change `log_dir`"
        )
    return path
