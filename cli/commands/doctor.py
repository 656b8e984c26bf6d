"""`glideway doctor`: checks a site's or a server's set-up."""

from pathlib import Path

import click

from glideway.cli import options, output, tables
from glideway.client import doctor as site_doctor
from glideway.client.settings import ClientSettings
from glideway.client.sites.split import load_sites
from glideway.common.config.loader import field_name, load, read_toml, setting_names
from glideway.server import doctor as server_doctor
from glideway.server.settings import ServerSettings
from glideway.server.sinks import machine_reports

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}


@click.command()
@click.argument("role", type=click.Choice(["site", "server"]), required=False)
@options.config
@options.state_dir
@options.database
@options.server_url
@options.site
@options.scheduler
@options.token_file
@options.ca_file
@options.pulsar_config
@options.listen
@options.statsd
@options.carbon
@options.collector
@click.option(
    "--save",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="Save the scheduler's commands and output, with names replaced, for a bug report.",
)
@options.as_json
def doctor(
    role: str | None, config: Path | None, save: Path | None, as_json: bool, **flags: object
) -> None:
    """Check a site's or a server's set-up, and say how to fix it.

    If you give neither `site` nor `server`, it tells from the settings which one you mean. It exits
    with 1 if a check fails. It checks all of a client's gateway sites, unless --site names one.
    """
    if (role or _role(config, flags)) == "server":
        found = list(server_doctor.findings(load(ServerSettings, config, flags), config))
    else:
        site = load_sites(config, flags)[0].client
        only = None if flags["site"] is None else str(flags["site"])
        found = list(site_doctor.findings(site, save, only))
        if site.machine_reports:
            found += machine_reports.site_findings(site.machine_reports)
    if as_json:
        output.print_json(found)
    else:
        rows = [(f.check, tables.plain(f.result, _COLOURS[f.result]), f.detail) for f in found]
        tables.show(tables.simple_table(["Check", "Result", "Detail"], rows))
    if any(finding.result == "failed" for finding in found):
        raise SystemExit(1)


def _role(config: Path | None, flags: dict[str, object]) -> str:
    """Returns "server" if more of the given settings belong to a server than to a site."""
    given = {name for name, value in flags.items() if value is not None}
    given |= {field_name(key) for key in (read_toml(config) if config else ())}
    for_server, for_site = (
        len(given.intersection(setting_names(kind))) for kind in (ServerSettings, ClientSettings)
    )
    return "server" if for_server > for_site else "site"
