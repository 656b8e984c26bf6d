"""The answers of the methods `status` and `demand`."""

from typing import Literal

from msgspec import Struct

from glideway.common.messages.budgets import BudgetStatus
from glideway.common.messages.glideins import (
    Decision,
    Downtime,
    Failure,
    Need,
)
from glideway.common.messages.problems import Problem
from glideway.common.messages.report import Section

SiteState = Literal["online", "unreadable", "stale", "offline"]


class Cover(Struct):
    """How many of the pool's idle jobs a site's glideins count for, and how far it is believed."""

    jobs: int  # in the last round, its new grants included
    credit: int  # the jobs that it may cover ahead of other sites' new glideins
    claimed_cpus: int  # of the glideins that it says are waiting or starting
    believed: bool  # False if that is far more than it was granted; it then covers nothing


class SiteStatus(Struct, kw_only=True):
    """One site's state and latest numbers. `cause` says why it is not online."""

    site: str
    state: SiteState
    cause: str | None = None
    connected: bool = False
    time: float | None = None
    age: float | None = None
    interval: float | None = None
    clock_offset: float = 0
    scheduler: str = ""
    client_version: str = ""
    notes: list[str] = []
    total: Section | None = None
    partitions: dict[str, Section] = {}
    downtimes: list[Downtime] = []
    decisions: list[Decision] = []
    failures: list[Failure] = []  # the latest few
    problems: list[Problem] = []  # empty when the site is well
    budgets: list[BudgetStatus] = []
    cover: Cover | None = None  # None unless it offers glideins


class SinkStatus(Struct):
    """Whether a sink is taking reports."""

    name: str
    error: str | None  # None while all is well
    backlog: int  # reports that wait to be sent


class DemandStatus(Struct):
    """The demand that the server knows. `age` is None if it was never read."""

    age: float | None
    too_old: bool
    needs: list[Need]  # one for each shape
    notes: list[str] = []
    unservable: int = 0  # the idle jobs that no site's glideins could run


class Status(Struct):
    """The result of `status`."""

    time: float
    sites: list[SiteStatus]
    sinks: list[SinkStatus] = []
    demand: DemandStatus | None = None
    problems: list[Problem] = []  # of the server and the pool; each site lists its own
