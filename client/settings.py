"""A site's settings. docs/reference/settings.md describes each."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import urlsplit

from glideway.client.glidein_settings import GlideinSettings
from glideway.client.plugins import SCHEDULERS
from glideway.common.config.loader import between, default_state_dir, defaults, suggest
from glideway.common.config.machine_reports import MachineReportSettings
from glideway.common.config.pulsar import read_pulsar_config
from glideway.common.config.units import Megabytes, Seconds
from glideway.common.errors import ConfigError
from glideway.common.messages.names import check_name
from glideway.common.messages.report import MAX_INTERVAL
from glideway.common.runner import parse_command_line

T = TypeVar("T")
CommandLine = Annotated[tuple[str, ...], parse_command_line]
_WEBSOCKET_SCHEMES = {"ws": "ws", "http": "ws", "wss": "wss", "https": "wss"}


def parse_server_url(value: object) -> str:
    """Returns the server's URL in its ws:// or wss:// form. Errors never quote it."""
    url = urlsplit(str(value).strip())
    if url.scheme not in _WEBSOCKET_SCHEMES or not url.hostname or url.port == 0:
        raise ValueError('not a server URL; write it as "wss://HOST:PORT/jsonrpc"')
    if "@" in url.netloc or url.query or url.fragment:
        raise ValueError("the URL must hold no password or query; put the token in `token_file`")
    path = url.path if url.path.strip("/") else "/jsonrpc"
    return f"{_WEBSOCKET_SCHEMES[url.scheme]}://{url.netloc}{path}"


def _server_urls(value: object) -> str | tuple[str, ...]:
    given = value if isinstance(value, list | tuple) else [value]
    urls = tuple(dict.fromkeys(map(parse_server_url, given)))
    if not urls:
        raise ValueError('names no server; write it as ["wss://HOST:PORT/jsonrpc"]')
    return urls if len(urls) > 1 else urls[0]


def _pattern(value: object) -> re.Pattern[str]:
    try:
        pattern = re.compile(str(value))
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"not a regular expression ({error})") from None
    if not pattern.groups:
        raise ValueError(r"needs a group in parentheses around the tool, as in '^g\d+_(.+)_'")
    return pattern


def _scheduler_name(value: object) -> str:
    name = str(value).strip().lower()
    if name != "auto" and name not in SCHEDULERS:
        raise ValueError(f"{value!r} is not a scheduler; {suggest(name, [*SCHEDULERS, 'auto'])}")
    return name


@dataclass(frozen=True)
class ClientSettings:
    """The top level of a site's settings file."""

    server: Annotated[str | tuple[str, ...], _server_urls] = "ws://127.0.0.1:11001/jsonrpc"
    site: Annotated[str, check_name] | None = None
    token_file: Path | None = None
    ca_file: Path | None = None
    transport: Literal["auto", "websocket", "post", "none"] = "auto"
    pulsar_config: Path | None = None
    pulsar_manager: str | None = None
    scheduler: Annotated[str, _scheduler_name] = "auto"
    state_dir: Path = field(default_factory=lambda: default_state_dir("client"))
    interval: Annotated[Seconds, between(0.1, MAX_INTERVAL)] = 60
    command_timeout: Annotated[Seconds, between(0.1, 3600)] = 60
    network_timeout: Annotated[Seconds, between(0.1, 3600)] = 20
    spool_limit: Annotated[Megabytes, between(1, 1e6)] = 100
    own_jobs_only: bool = False
    router_account: str | None = None
    commands: dict[str, CommandLine] = field(default_factory=dict)
    command_prefix: CommandLine = ()
    tool_attribute: str | None = None  # "name" is the job's name
    tool_pattern: Annotated[re.Pattern[str], _pattern] | None = None
    jobwatch_dir: Path | None = None
    glideins: GlideinSettings | None = None
    machine_reports: MachineReportSettings | None = None
    # The schedulers' own tables, such as [kubernetes], by name. `Scheduler.options` reads them.
    tables: Annotated[dict[str, Any], SCHEDULERS] = field(default_factory=dict)

    token_dir: Path | None = None  # holds NAME.token for each gateway site

    def __post_init__(self) -> None:
        if self.tool_pattern and not self.tool_attribute:
            object.__setattr__(self, "tool_attribute", "name")
        if self.pulsar_config:
            self._apply_pulsar_config(self.pulsar_config)
        if self.glideins and (names := self.glideins.gateway_sites):
            self._check_gateway_sites(names)

    def _check_gateway_sites(self, names: list[str]) -> None:
        if self.pulsar_config:
            raise ValueError("Pulsar's broker carries one site; remove `site` from the kinds")
        if self.site in names:
            raise ValueError(
                f"`{self.site}` names both a gateway site and the client's own; rename one. With "
                "gateway sites, `glideway client` runs them all and takes no --site"
            )
        if self.token_file and not self.token_dir:
            raise ValueError(
                "`token_file` is for the client's own site; set `token_dir` to a folder that has "
                f"a token for each gateway site, such as {names[0]}.token"
            )

    def _apply_pulsar_config(self, pulsar_config: Path) -> None:
        if self.transport != "auto":
            raise ValueError("with `pulsar_config`, reports go to the broker; remove `transport`")
        if self.glideins and not self.glideins.demand_file:
            problem = "with `pulsar_config`, the server cannot say how many glideins to start"
            raise ValueError(f"{problem}; set `glideins.demand_file`, or remove [glideins]")
        if self.site is None:
            object.__setattr__(self, "site", read_pulsar_config(pulsar_config).site)

    @property
    def servers(self) -> tuple[str, ...]:
        """The servers' URLs, in order of preference."""
        return (self.server,) if isinstance(self.server, str) else self.server

    @property
    def sends_records(self) -> bool:
        """Whether glideins' records go to a server. Pulsar's broker carries only reports."""
        return self.transport != "none" and not self.pulsar_config

    def table(self, kind: type[T]) -> T:
        """Returns a scheduler's own table as the file gave it, or else with its defaults."""
        given = [table for table in self.tables.values() if type(table) is kind]
        return given[0] if given else defaults(kind, self.scheduler)

    def required_site(self) -> str:
        """Returns the site's name, or raises ConfigError if none is set."""
        if self.site is None:
            raise ConfigError('the site has no name; give --site NAME, or set site = "NAME"')
        return self.site
