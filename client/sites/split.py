"""Splits a client's settings into those of its sites, each as if it had a client of its own."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from glideway.client.delivery import spool
from glideway.client.glidein_settings import GatewaySiteSettings, Kind, gateway_site_name
from glideway.client.glideins import ledger
from glideway.client.glideins.budgets import copies
from glideway.client.glideins.ledger import Ledger
from glideway.client.glideins.limits.shared import SharedCaps
from glideway.client.glideins.tracking import UNKNOWN_KIND
from glideway.client.settings import ClientSettings
from glideway.common.allocation.tags import site_prefix_of, tag_prefix
from glideway.common.config.loader import load, suggest
from glideway.common.errors import ConfigError, StateError
from glideway.common.messages.glideins import MAX_KINDS
from glideway.common.storage.sqlite import explained

FOLDER = "sites"  # in the client's state folder; it has one state folder for each gateway site
_IN_USE = "in-use"  # a file in a gateway site's folder, from its first cycle until it has left
_NO_GLIDEINS = Kind(max_total=0)


@dataclass(frozen=True)
class Sites:
    """The sites of one client, each with its settings.

    A gateway site that the settings have dropped is *leaving*: it starts no glideins, follows
    those that it has to their end, and delivers their records. After that it is *former*.
    """

    client: ClientSettings
    own: ClientSettings | None
    gateways: dict[str, ClientSettings]  # the leaving ones too
    leaving: frozenset[str] = frozenset()
    former: tuple[ClientSettings, ...] = ()
    shared: SharedCaps | None = None

    @property
    def all(self) -> list[ClientSettings]:
        return [*filter(None, [self.own]), *self.gateways.values()]

    @property
    def is_plain(self) -> bool:
        """Whether the client is one site, and has never been more."""
        return not (self.gateways or self.former)

    def has_kinds(self, site: ClientSettings) -> bool:
        """Whether the settings give a site any kinds. Without, it only follows what it has."""
        kinds = self.client.glideins.partitions.values() if self.client.glideins else ()
        return any((kind.site or self.client.site) == site.site for kind in kinds)

    def named(self, name: str | None) -> list[ClientSettings]:
        """Returns the site of this name, or for None all that it has had. Raises ConfigError."""
        if name is None or self.is_plain:
            return [*self.all, *self.former]
        known = {each.site: each for each in [*self.former, *self.all] if each.site}
        if name not in known:
            raise ConfigError(f"the client has no site named {name!r}; {suggest(name, known)}")
        return [known[name]]


def load_sites(
    config: Path | None, flags: Mapping[str, object]
) -> tuple[Sites, list[ClientSettings]]:
    """Returns a command's client, and the sites that it is about.

    With gateway sites, --site chooses a site. Without them it names the only one.
    """
    name, client = flags.get("site"), load(ClientSettings, config, {**flags, "site": None})
    has_gateway_sites = client.glideins and client.glideins.gateway_sites
    if name is None or has_gateway_sites or name in (client.site, *_folders(client)):
        sites = split(client)
        return sites, sites.named(None if name is None else str(name))
    sites = split(load(ClientSettings, config, flags))
    return sites, sites.named(None)


def split(client: ClientSettings) -> Sites:
    """Returns the sites of the settings, and those that only the state folder remembers."""
    kinds: dict[str | None, dict[str, Kind]] = defaultdict(dict)
    for name, kind in client.glideins.partitions.items() if client.glideins else ():
        kinds[kind.site][name] = replace(kind, site=None) if kind.site else kind
    own_kinds = kinds.pop(None, {})
    top = client.state_dir
    ledgers = {name: _saved(top / FOLDER / name) for name in _folders(client)}
    gateways = {name: _gateway_site(client, name, each) for name, each in kinds.items() if name}
    leaving, former = set(), []
    for name in sorted(ledgers.keys() - {*gateways, client.site}):
        saved, folder = ledgers[name], top / FOLDER / name
        in_use = os.access(folder / _IN_USE, os.F_OK) or spool.is_asked_to_resend(folder)
        if client.glideins and (in_use or not saved or not saved.is_empty):
            gateways[name] = _gateway_site(client, name, _closed_kinds(saved))
            leaving.add(name)
        else:
            former.append(_gateway_site(client, name, {}))
    if not client.glideins or not (gateways or ledgers):
        return Sites(client, client, gateways, former=tuple(former))
    own_ledger, own = _saved(top), None
    if own_kinds and gateways and not client.site:
        raise ConfigError(
            f"the kind {next(iter(own_kinds))} names no `site`, and the client has none of its "
            'own; add site = "NAME" to that kind, or at the top of the settings file'
        )
    if own_kinds or client.site:
        own = _own_site(client, own_kinds, own_ledger) if gateways else client
    elif own_ledger:
        _check_none_left(client, own_ledger, [*gateways, *ledgers])
    # If the client's own site was a gateway site before, that folder counts as another site's.
    known = {
        f"{FOLDER}/{name}" if name == client.site else name: _or_copy(saved, top / FOLDER / name)
        for name, saved in ledgers.items()
    }
    known[client.site or ""] = _or_copy(own_ledger, top)
    homes = {n: kind.site or client.site or "" for n, kind in client.glideins.partitions.items()}
    shared = SharedCaps(client.glideins, homes, known)
    return Sites(client, own, gateways, frozenset(leaving), tuple(former), shared)


def set_in_use(site: ClientSettings, in_use: bool) -> None:
    """Marks a gateway site as one that must be leaving before it is former. Raises StateError."""
    with explained(file := site.state_dir / _IN_USE):
        if in_use:
            file.touch()
        else:
            file.unlink(missing_ok=True)


def _gateway_site(client: ClientSettings, name: str, kinds: dict[str, Kind]) -> ClientSettings:
    glideins = None
    if kinds and (common := client.glideins):
        glideins = replace(
            common,
            **vars(common.sites.get(name, GatewaySiteSettings())),
            partitions=kinds,
            sites={},
            other_pilots=[],
            log_dir=common.log_dir and common.log_dir / FOLDER / name,
        )
    return replace(
        client,
        site=name,
        state_dir=client.state_dir / FOLDER / name,
        token_file=client.token_dir and client.token_dir / f"{name}.token",
        glideins=glideins,
        # These are about the submit host's own queue and nodes.
        router_account=None,
        jobwatch_dir=None,
        machine_reports=None,
        own_jobs_only=True,
    )


def _own_site(
    client: ClientSettings, kinds: dict[str, Kind], saved: Ledger | None
) -> ClientSettings:
    """The client's own site. The caps of [glideins] are the client's, so they are not its own."""
    assert client.glideins
    if not kinds and saved and saved.is_empty:
        return replace(client, glideins=None)
    uncapped = vars(GatewaySiteSettings(budget=client.glideins.budget))
    kinds = kinds or _closed_kinds(saved)
    return replace(
        client, glideins=replace(client.glideins, **uncapped, partitions=kinds, sites={})
    )


def _closed_kinds(saved: Ledger | None) -> dict[str, Kind]:
    """Stand-ins for the kinds that a ledger has glideins of. They cancel those that wait."""
    gateways = {e.kind: e.gateway or None for e in (saved.entries.values() if saved else ())}
    latest = list(gateways.items())[-MAX_KINDS:]
    kinds = {name: replace(_NO_GLIDEINS, gateway=gateway) for name, gateway in latest}
    return kinds or {UNKNOWN_KIND: _NO_GLIDEINS}


def _check_none_left(client: ClientSettings, saved: Ledger, gateways: list[str]) -> None:
    """Raises ConfigError if the client's own site has lost its name, but not its glideins."""
    if set(map(site_prefix_of, saved.entries)) - set(map(tag_prefix, gateways)):
        raise ConfigError(
            f"the ledger in {client.state_dir} has glideins of the client's own site; set `site` "
            "in the settings file to that site's name until they have ended"
        )


def _folders(client: ClientSettings) -> Iterator[str]:
    with explained(parent := client.state_dir / FOLDER):
        for folder in parent.iterdir() if os.path.isdir(parent) else ():  # noqa: PTH112
            with contextlib.suppress(ValueError):
                if folder.is_dir():
                    yield gateway_site_name(folder.name)


def _or_copy(saved: Ledger | None, state_dir: Path) -> Ledger:
    """A site's ledger or, if that is lost or damaged, the copy that it keeps for its budgets."""
    if saved and saved.time:
        return saved
    return _saved(state_dir / copies.FOLDER) or Ledger()


def _saved(state_dir: Path) -> Ledger | None:
    try:
        return ledger.load(state_dir)
    except StateError:  # the site's own cycle reports it
        return None
