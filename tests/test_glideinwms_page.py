"""docs/operator/glideinwms.md: its example, and the settings that its tables name."""

import re
import textwrap
from dataclasses import fields
from xml.etree import ElementTree

from glideway.client.glidein_settings import GlideinSettings, Kind
from glideway.client.glideins.worker.profile import profile
from glideway.client.settings import ClientSettings
from glideway.client.sites.split import split
from glideway.common.config.loader import load
from glideway.server.settings import ServerSettings
from tests.support import ROOT

PAGE = (ROOT / "docs/operator/glideinwms.md").read_text()


def example(language):
    return textwrap.dedent(PAGE.split(f"```{language}\n")[1].split("```")[0])


def test_the_example_gives_the_glideins_of_the_entry(tmp_path):
    entry = ElementTree.fromstring(example("xml"))
    theirs = {each.get("name"): each.get("value") for each in entry.iterfind(".//*[@value]")}
    (tmp_path / "site.toml").write_text(example("toml"))
    client = load(ClientSettings, tmp_path / "site.toml", {"state_dir": str(tmp_path / "state")})
    [site] = split(client).all
    kind = site.glideins.partitions[entry.get("name")]

    assert site.token_file == tmp_path / "tokens/Cedar.token"
    assert kind.gateway == f"{entry.get('gridtype')} {entry.get('gatekeeper')}"
    sizes = [int(theirs[name]) for name in ("+xcount", "+maxMemory", "+maxWallTime")]
    assert [kind.cpus, kind.memory, kind.walltime / 60] == sizes
    advertised = profile(site.glideins, site.site, entry.get("name")).attributes
    for name in ("GLIDEIN_Site", "GLIDEIN_Country"):
        assert advertised[name] == theirs[name]


def test_the_tables_name_only_settings_that_exist():
    tables = (Kind, GlideinSettings, ClientSettings, ServerSettings)
    settings = {field.name for table in tables for field in fields(table)}
    ours = " ".join(re.findall(r"^\|.*\|(.*)\|$", PAGE.split("## Settings")[1], re.MULTILINE))
    foreign = {"start_expr", "glidein_config", "arc_resources", "arc_rte"}
    assert set(re.findall(r"`([a-z_]+)`", ours)) - settings == foreign
