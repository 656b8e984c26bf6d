"""The messages that say why a pool's job waits, and which sites can serve the demand."""

from msgspec import Struct

from glideway.common.messages.fields import Text
from glideway.common.messages.glideins import Need, Shape
from glideway.common.messages.status import DemandStatus


class WhyQuery(Struct):
    """The parameters of `why`."""

    job: Text  # "12.0", "12" or "schedd#12.0"


class SiteReason(Struct):
    """What stands between a job and one kind of glidein. `kind` is None for a whole site."""

    site: str
    kind: str | None
    can_run: bool  # whether nothing but a cap or time stands between them
    reason: str


class Why(Struct, kw_only=True):
    """The result of `why`."""

    job: str  # as "schedd#12.0"
    user: str
    shape: Shape | None = None  # None if the job is not demand
    servable: bool = False  # whether any of `sites` can run it
    summary: str
    free_slots: int = 0  # that match it
    sites: list[SiteReason] = []
    notes: list[str] = []


class DemandQuery(Struct):
    """The parameters of `demand`."""

    by_class: bool = False


class ServedClass(Struct):
    """A class of idle jobs, and the sites that can serve it."""

    need: Need
    sites: list[str]
    undecided: bool = False  # some kind has yet to show whether its nodes suit the class
    users: dict[str, int] = {}  # how many of the jobs each of the main users has
    example: str = ""  # the id of the job that has waited longest


class DemandByClass(DemandStatus):
    """The result of `demand` with `by_class`. Old servers and sites' tokens give no classes."""

    classes: list[ServedClass] | None = None
