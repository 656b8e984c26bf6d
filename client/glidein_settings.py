"""The `[glideins]` settings. docs/site/glideins.md describes each."""

import math
import re
import string
from collections import Counter
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Annotated

from glideway.client.classad_settings import (
    MAX_OWN_ATTRIBUTES,
    Attributes,
    check_attributes,
    check_repository,
    check_start,
    cvmfs_attributes,
    merge,
)
from glideway.common.config.loader import between, suggest
from glideway.common.config.units import Megabytes, Seconds
from glideway.common.messages.glideins import MAX_KINDS, Priority, Shape, Sizing
from glideway.common.messages.names import check_name

PLACEHOLDERS = (
    *("cpus", "gpus", "memory_mb", "memory_kb", "memory_per_cpu_mb", "memory_per_cpu_kb"),
    "memory_per_cpu_bytes",
    *("disk_mb", "disk_per_cpu_mb", "walltime_seconds", "walltime_minutes", "walltime_hms"),
    *("if_no_gpus", "if_multicore"),  # conditions for their line; replaced by nothing
)
_GATEWAY = re.compile(
    r"condor [\w.@-]+ [\w.:\[\]?=-]+|arc (https://)?[\w.\[\]-][\w.:\[\]-]*(?<!:)(/[\w./-]*)?",
    re.ASCII,
)


def _line(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int | float) or re.search(r"[\0\r\n]", str(value)):
        raise ValueError(f"{value!r} must be one line of text")
    return str(value)


def _variable(value: object) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", str(value), re.ASCII):
        raise ValueError(f"{value!r} is not a valid variable name; use letters, digits and _")
    return str(value)


def _knob(value: object) -> str:
    if not re.fullmatch(r"[A-Za-z_][\w.]*", str(value), re.ASCII):
        raise ValueError(f"{value!r} is not the name of an HTCondor setting")
    return str(value)


def gateway_site_name(value: object) -> str:
    """Returns the name of a gateway site, which also names its folder and its token's file."""
    if not re.fullmatch(r"\w[\w.-]*", name := check_name(value), re.ASCII):
        raise ValueError(f"{name!r} cannot name a gateway site; use letters, digits, _, . and -")
    return name


def _template(value: str) -> str:
    for _, name, spec, conversion in string.Formatter().parse(value):
        if name is not None and (name not in PLACEHOLDERS or spec or conversion):
            raise ValueError(f"{{{name}}} is not a placeholder; {suggest(name, PLACEHOLDERS)}")
    return value


def _day(value: object) -> date:
    try:
        day = date.fromisoformat(
            str(value).strip().removesuffix("+00:00").removesuffix(" 00:00:00")
        )
    except ValueError:
        raise ValueError(f"{str(value)!r} is not a day; write it as 2027-01-31") from None
    if not 1970 < day.year < 5000:
        raise ValueError(f"{day} is out of range; use a year from 1971 to 4999")
    return day


def _gateway(value: object) -> str:
    """Checks a `grid_resource`. Errors never quote it, as a URL may hold a password."""
    kind, *names = _line(value).split() or [""]
    gateway = " ".join([kind.lower(), *names])
    if not _GATEWAY.fullmatch(gateway):
        raise ValueError(
            'write it as "condor ce.example.org ce.example.org:9619" for an HTCondor-CE (its '
            'schedd, and then its collector), or as "arc https://arc.example.org" for ARC'
        )
    return gateway


Line = Annotated[str, _line]
Variable = Annotated[str, _variable]
Cap = Annotated[int, between(0, 1e9)]
Size = Annotated[Megabytes, between(1, 1e9)]
Start = Annotated[str, check_start]
Day = Annotated[date, _day]
Hours = Annotated[float, between(0, 1e12)]


@dataclass(frozen=True)
class BudgetSettings:
    """The table `budget`, of the site or of a kind: the most hours that glideins are charged."""

    core_hours: Hours | None = None
    gpu_hours: Hours | None = None
    from_: Day | None = None
    until: Day | None = None  # the first day after the period
    pace: bool = False

    def __post_init__(self) -> None:
        if self.core_hours is None and self.gpu_hours is None:
            raise ValueError("needs `core_hours` or `gpu_hours`")
        if self.from_ and self.until and self.until <= self.from_:
            raise ValueError("`until` is the first day after the period, so put it after `from`")
        if self.pace and not self.until:
            raise ValueError("`pace` spreads the hours over a period, so it needs `until`")


@dataclass(frozen=True)
class Kind:
    """One kind of glidein: a table `[glideins.partitions.NAME]`."""

    queue: Line | None = None  # None is the kind's name; "" is the scheduler's default
    max_total: Cap = 100
    max_idle: Cap = 10
    max_per_cycle: Cap = 10
    walltime: Annotated[Seconds, between(10, 365 * 86400)] = 20 * 3600
    os: Annotated[str, check_name] = ""
    # With `cpus` and `memory`, every glidein has that size.
    cpus: Annotated[int, between(1, 1e6)] | None = None
    memory: Size | None = None
    disk: Size | None = None
    gpus: Cap = 0
    min_cpus: Cap = 0
    min_memory: Megabytes = 0
    min_disk: Megabytes = 0
    min_gpus: Cap = 0
    max_cpus: Annotated[int, between(1, 1e6)] = 8
    max_memory: Size = 16 * 1024
    max_disk: Size = 100 * 1024
    max_gpus: Cap = 0
    gpu_only: bool = False
    cpu_only: bool = False
    memory_per_core: Size | None = None
    memory_margin: Annotated[float, between(1, 10)] = 1.05
    priorities: list[Priority] = field(default_factory=lambda: ["gpus", "memory"])
    arrays: bool = True
    check_limits: bool = True  # False where the cluster moves jobs out of `queue`
    directives: list[Line] = field(default_factory=list)
    size_directives: list[Annotated[str, _line, _template]] | None = None
    submit_arguments: list[Line] = field(default_factory=list)
    environment: dict[Variable, Line] = field(default_factory=dict)
    attributes: Annotated[Attributes, check_attributes] = field(default_factory=dict)
    start: Start = ""
    budget: BudgetSettings | None = None
    gateway: Annotated[str, _gateway] | None = None  # as HTCondor's `grid_resource` takes it
    gateway_token_file: Path | None = None
    site: Annotated[str, gateway_site_name] | None = None  # None is the client's own

    def __post_init__(self) -> None:
        if (self.cpus is None) != (self.memory is None) or (self.gpus and not self.cpus):
            raise ValueError(
                "a fixed size needs both `cpus` and `memory`; to size glideins to the jobs, "
                "use `max_cpus`, `max_memory` and `max_gpus` instead"
            )
        if (file := self.gateway_token_file) and re.search(r"\beyJ.*\..*\.", file.name):
            raise ValueError(
                "`gateway_token_file` takes a file's name, not a token; save it in one"
            )
        if self.gateway_token_file and not self.gateway:
            raise ValueError("`gateway_token_file` needs `gateway`; set that, or remove it")
        if self.site and not self.gateway:
            raise ValueError("only a kind with `gateway` can be of another site; remove `site`")
        if self.gpu_only and self.cpu_only:
            raise ValueError("`gpu_only` and `cpu_only` exclude each other; remove one")
        if self.gpu_only and self.cpus and not self.gpus:
            raise ValueError("`gpu_only` with a fixed size needs `gpus`")
        if len(self.priorities) > 10:
            raise ValueError("`priorities` has more than 10 entries; name each at most once")
        smallest, largest = self.sizing.smallest, self.sizing.largest
        for name in ("cpus", "memory_mb", "disk_mb", "gpus"):
            if getattr(smallest, name) > getattr(largest, name):
                setting = name.removesuffix("_mb")
                raise ValueError(f"`min_{setting}` is above the kind's largest size; lower it")

    @cached_property
    def sizing(self) -> Sizing:
        """The kind's size settings, in the form that the allocator uses."""
        least_gpus = max(self.min_gpus, self.gpu_only)
        smallest = Shape(self.min_cpus, self.min_memory, self.min_disk, int(least_gpus))
        if self.cpus and self.memory:
            size, gpus = (self.cpus, self.memory, self.disk or self.max_disk), self.gpus
        else:
            size = self.max_cpus, self.max_memory, self.max_disk
            gpus = self.max_gpus or int(self.gpu_only)
        largest = Shape(*size, 0 if self.cpu_only else gpus, int(self.walltime), self.os)
        return Sizing(smallest, largest, bool(self.cpus), self.memory_per_core or 0)

    def memory_for(self, shape: Shape) -> int:
        """The MB to ask for a glidein: its own and `memory_margin`, as far as the kind allows."""
        sizing = self.sizing
        most = min(sizing.largest.memory_mb, shape.cpus * sizing.memory_per_core or math.inf)
        padded = math.ceil(shape.memory_mb * self.memory_margin)
        return max(shape.memory_mb, int(min(padded, most)))


@dataclass(frozen=True)
class GatewaySiteSettings:
    """A table `[glideins.sites.NAME]`: the caps and the budget over one gateway site's kinds."""

    max_total: Cap | None = None
    max_idle: Cap | None = None
    max_total_cpus: Cap | None = None
    max_total_gpus: Cap | None = None
    budget: BudgetSettings | None = None


@dataclass(frozen=True)
class S3Settings:
    """The table `[glideins.s3]`: where to upload glideins' logs."""

    url: Line
    bucket: Line
    secrets_file: Path
    region: Line = "us-east-1"


@dataclass(frozen=True)
class GlideinSettings:
    """The table `[glideins]`: the kinds, the caps over all of them, and the worker."""

    partitions: dict[Annotated[str, check_name], Kind]
    # Caps over all kinds.
    max_total: Cap | None = None
    max_idle: Cap | None = None
    max_total_cpus: Cap | None = None
    max_total_gpus: Cap | None = None
    other_pilots: list[Line] = field(default_factory=list)  # job names to count, never cancel
    demand_file: Path | None = None
    demand_max_age: Annotated[Seconds, between(1, 86400)] = 900
    # The worker.
    collector: Line | None = None
    pool_token_file: Path | None = None
    idle_exit: Annotated[Seconds, between(1, 86400)] = 1200
    join_timeout: Annotated[Seconds, between(1, 86400)] = 600
    condor_config: dict[Annotated[str, _knob], Line] = field(default_factory=dict)
    tarball: Path | None = None
    image: Line | None = None
    image_binds: list[Line] = field(default_factory=list)
    apptainer: Line = "apptainer"
    health_checks: list[Path] = field(default_factory=list)
    health_timeout: Annotated[Seconds, between(1, 86400)] = 120
    # The batch job that runs the worker.
    start_script: Path | None = None
    scratch_dir: Line | None = None
    setup: list[Line] = field(default_factory=list)
    environment: dict[Variable, Line] = field(default_factory=dict)
    log_dir: Path | None = None
    s3: S3Settings | None = None
    # What the worker advertises, and which jobs it takes.
    attributes: Annotated[Attributes, check_attributes] = field(default_factory=dict)
    start: Start = ""
    cvmfs: list[Annotated[str, check_repository]] = field(default_factory=list)
    accept_jobs_for: Annotated[Seconds, between(1, 365 * 86400)] | None = None
    health_interval: Annotated[Seconds, between(1, 86400)] | None = None  # None: check only once
    wrapper: list[Line] = field(default_factory=list)
    pool: Line | None = None  # names the pool in tags, in place of its addresses
    budget: BudgetSettings | None = None
    sites: dict[Annotated[str, gateway_site_name], GatewaySiteSettings] = field(
        default_factory=dict
    )

    def __post_init__(self) -> None:
        self._check_sites()
        if not self.collector and not self.start_script:
            raise ValueError("needs `collector`, the pool to join, or a `start_script` of your own")
        if self.wrapper and not self.wrapper[0].strip():
            raise ValueError('`wrapper` must begin with a program, as in ["cvmfsexec", "--"]')
        checked = {name.lower() for each in self.cvmfs for name in cvmfs_attributes(each)}
        for name, kind in self.partitions.items():
            attributes = merge(self.attributes, kind.attributes)
            if len(attributes) > MAX_OWN_ATTRIBUTES:
                raise ValueError(f"the kind {name} has more than {MAX_OWN_ATTRIBUTES} `attributes`")
            if fixed := [each for each in attributes if each.lower() in checked]:
                raise ValueError(
                    f"`cvmfs` sets {fixed[0]} on each node; remove it from `attributes`"
                )

    def _check_sites(self) -> None:
        kinds = Counter(kind.site for kind in self.partitions.values())
        if not 0 < max(kinds.values(), default=0) <= MAX_KINDS:
            raise ValueError(f"needs 1 to {MAX_KINDS} tables [glideins.partitions.NAME] for a site")
        for name in self.sites.keys() - kinds.keys():
            hint = f'did you forget site = "{name}" in its kinds?'
            raise ValueError(f"no kind is of the site in [glideins.sites.{name}]; {hint}")
        if self.budget and any(kinds):
            raise ValueError(
                "gateway sites keep their accounts apart, so they cannot share [glideins.budget]; "
                "give each a [glideins.sites.NAME.budget], and the other kinds a `budget` each"
            )
        if self.demand_file and len(kinds) > 1:
            raise ValueError(
                "each site would serve all of `demand_file`; let a server share out the demand, "
                "or remove `site` from the kinds"
            )

    @property
    def gateway_sites(self) -> list[str]:
        """The sites that the kinds name."""
        return list(dict.fromkeys(kind.site for kind in self.partitions.values() if kind.site))

    def queue_of(self, kind: str) -> str:
        """The partition that a kind submits to. An empty name means the scheduler's default."""
        settings = self.partitions[kind]
        if settings.queue is not None:
            return settings.queue
        return "" if settings.gateway else kind
