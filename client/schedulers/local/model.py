"""The local queue's types, and arithmetic on resources."""

from enum import StrEnum

from msgspec import Struct

from glideway.common.messages.report import Resources


class Phase(StrEnum):
    """Where a job is in its life."""

    HELD = "held"
    IDLE = "idle"
    RUNNING = "running"
    ENDED = "ended"


class EndReason(StrEnum):
    """Why a job ended."""

    EXITED = "exited"
    CANCELLED = "cancelled"
    TIMEOUT = "timeout"
    LOST = "lost"  # no exit code was left, as after a reboot


class JobSpec(Struct, kw_only=True, frozen=True):
    """What a submitter asks to have run."""

    command: tuple[str, ...] = ()  # with a script: its arguments
    script: str = ""  # run from a private file, so that its text is in no process list
    name: str = ""
    resources: Resources = Resources(cpus=1)
    walltime: float | None = None
    environment: dict[str, str] = {}  # added to what it inherits from the submitter
    folder: str = ""  # where it runs; by default where it was submitted


class LocalJob(Struct, kw_only=True):
    """A job as the queue records it."""

    id: int
    name: str
    state: Phase
    cpus: int
    memory_mb: int
    gpus: int
    walltime: float | None
    submitted_at: float
    eligible_at: float | None
    started_at: float | None
    stopping_at: float | None  # when it was asked to end
    ended_at: float | None
    outcome: EndReason | None
    exit_code: int | None  # as a shell gives it: 128 + N after signal N
    token: str  # marks its processes

    @property
    def resources(self) -> Resources:
        return Resources(self.cpus, self.memory_mb, self.gpus)


def fits(need: Resources, available: Resources) -> bool:
    return (
        need.cpus <= available.cpus
        and need.memory_mb <= available.memory_mb
        and need.gpus <= available.gpus
    )


def left_over(available: Resources, jobs: list[LocalJob]) -> Resources:
    """Returns what remains of `available` while these jobs run."""
    return Resources(
        max(0, available.cpus - sum(job.cpus for job in jobs)),
        max(0, available.memory_mb - sum(job.memory_mb for job in jobs)),
        max(0, available.gpus - sum(job.gpus for job in jobs)),
    )
