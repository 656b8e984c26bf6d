"""What the server and its child processes tell each other about the pool."""

from msgspec import Struct

from glideway.common.htcondor.expressions import Ad
from glideway.common.messages.glideins import FreeSlot, Need, Shape

# The names under which a sample's ad describes its worker's GPUs, one each.
GPU_ATTRIBUTES = tuple(f"gpus_{number}" for number in range(1, 65))


class ScheddAddress(Struct):
    """How to reach a schedd, as the collector lists it."""

    name: str
    address: str
    version: str


class PoolRequest(Struct):
    """Asks `schedd` for its ScheddDemand or, without one, the collector for the PoolState."""

    collector: str | None = None
    schedd: ScheddAddress | None = None
    constraint: str = "true"
    attributes: set[str] = set()  # of the jobs or slots: those that the other side refers to
    ended: dict[str, int] = {}  # as in the sites' supplies
    sampled_at: dict[str, float] = {}  # by `Sample.group`


class JobClass(Struct):
    """Idle jobs that have one shape, and that every machine treats alike."""

    need: Need
    ad: Ad  # `requirements`, without what the shape says, and every attribute that matching reads
    users: dict[str, int] = {}  # how many of the jobs each of the main users has
    example: str = ""  # the id of the job that has waited longest


class SlotGroup(Struct):
    """Free slots that every job treats alike, apart from their size."""

    ad: Ad | None  # `start`, and every attribute that matching reads; None if they were too many
    slots: list[FreeSlot]


class Sample(Struct):
    """The ad of one worker of a glidein, from which its kind's ad is learnt."""

    group: str  # equal for the workers of one kind and profile, with GPUs or without
    tag: str
    worker: str
    profile: str
    has_gpus: bool
    ad: Ad


class PoolState(Struct):
    """What the collector knows: the schedds, the free slots and our glideins."""

    schedds: list[ScheddAddress] = []
    free: list[SlotGroup] = []
    joined: dict[str, int] = {}  # glideins in the pool, by tag
    claimed: set[str] = set()  # the tags with a glidein that runs a job
    samples: list[Sample] = []
    slots: dict[str, int] = {}  # of the glideins in the pool, by tag


class ScheddDemand(Struct):
    """The idle jobs of one schedd, by class."""

    classes: list[JobClass]
    notes: list[str] = []


class Reading(Struct):
    """One reading of the whole pool, before any matching."""

    time: float
    state: PoolState
    classes: list[JobClass]
    job_attributes: set[str]  # those that were asked for
    notes: list[str]


class JobRequest(Struct):
    """Asks a schedd for one job, as a list of at most one FoundJob. `proc` None means any."""

    schedd: ScheddAddress
    cluster: int
    proc: int | None
    constraint: str  # the jobs that are demand
    job_user: str | None
    attributes: set[str]  # those that machines refer to


class FoundJob(Struct):
    """One job: either what matching needs of it, or why it is not demand."""

    id: str
    user: str
    not_demand: str = ""  # completes "The job ..."
    shape: Shape = Shape()
    ad: Ad = {}  # as in JobClass
