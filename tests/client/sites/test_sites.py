"""One client that stands as several sites."""

import json
import shutil
import threading

import pytest

from glideway.client.settings import ClientSettings
from glideway.client.sites import rounds
from glideway.common.allocation.tags import tag_prefix
from glideway.common.config.loader import load
from glideway.common.errors import ConfigError
from tests.support import eventually

OWN = 'site = "home"\ntoken_file = "tokens/home.token"'


def test_each_site_stands_alone_to_the_server_and_the_commands(factory, schedd):
    factory.add_tokens("home", "east", "west")
    kinds = {"here": None, "e1": "east", "e2": "east", "w": "west"}
    tables = "sites.east = { max_total = 3, budget = { core_hours = 1000 } }"
    factory.write(kinds, top=OWN, glideins=tables)
    schedd.add(user="somebody")
    factory.set_demand(100)
    plan = factory("client", "--dry-run", "--site", "west")
    assert (plan.count("# ========"), plan.count("2 of this"), len(schedd.jobs)) == (1, 1, 1)
    factory.cycle_until(lambda: schedd.counts("home", "east", "west") == (2, 3, 2))
    schedd.start(schedd.of("east") + schedd.of("west"))
    factory.cycle()
    home, east = (factory.statuses()[name].total for name in ("home", "east"))
    assert (home.jobs.idle, home.jobs.running, home.capacity.cpus.total) == (3, 0, 8)
    assert (east.jobs, east.capacity, east.glideins.running) == (None, None, 3)
    assert json.loads(factory("snapshot", "--site", "west", "--json"))["total"]["glideins"][
        "running"
    ] == len(schedd.of("west"))
    rows = json.loads(factory("usage", "--json"))["rows"]
    assert {row["site"]: row["glideins"] for row in rows} == {"east": 3, "west": 2}
    assert [r["site"] for r in json.loads(factory("usage", "--json", "--site=west"))["rows"]] == [
        "west"
    ]
    assert "say with --site" in factory("budget", "--spent-core-hours=5", code=2)
    assert "400 spent" in factory("budget", "--site=east", "--spent-core-hours=400")
    checks = {each["check"] for each in json.loads(factory("doctor", "--json"))}
    assert {"scheduler", "east: kind e2", "east: budget", "west: server", "home: token"} <= checks
    assert "east: " not in factory("doctor", "--json", "--site=west")

    assert "did you mean `west`?" in factory("stop", "--site=wset", code=1)
    assert "Removed 2 glideins of west." in factory("stop", "--site=west")
    factory.cycle()
    assert schedd.counts("home", "east", "west") == (2, 3, 0)
    factory("stop")
    factory.add_tokens("north")
    factory.write(kinds | {"n": "north"}, top=OWN)
    factory.cycle()
    assert len(schedd.jobs) == 1
    assert [each.code for each in factory.statuses()["north"].problems] == ["stopped"]
    assert "Cleared at north: the stop" in factory("resume", "--site=north")
    factory.cycle_until(lambda: schedd.counts("home", "east", "west", "north") == (0, 0, 0, 2))


def test_calls_to_the_schedd_do_not_grow_with_the_sites(factory, schedd):
    def calls_of(prefix, count):
        """The calls of a cycle that has all to do, and then of `retire` and `stop`."""
        sites = [f"{prefix}{number}" for number in range(count)]
        factory.add_tokens(*sites)
        kinds, budget = {site: site for site in sites}, "\nbudget = { core_hours = 1e6 }"
        factory.write(kinds, each="max_total = 4" + budget)
        factory.cycle_until(lambda: schedd.counts(*sites) == (4,) * count)
        schedd.start(job for site in sites for job in schedd.of(site)[:2])
        factory.cycle()
        schedd.remove([schedd.of(site)[0] for site in sites])
        factory.write(kinds, each="max_total = 2" + budget)
        found = []
        for command in ("client", "--once"), ("retire",), ("stop",):
            schedd.calls.clear()
            factory(*command)
            found.append((dict(schedd.calls), set(schedd.counts(*sites))))
        shutil.rmtree(factory.folder / "state")
        return found

    factory.set_demand(1000)
    few = calls_of("few", 2)
    assert few[0] == ({"read": 2, "read_history": 1, "tidy_up": 1, "cancel_pending": 1}, {2})
    assert [left for _, left in few] == [{2}, {1}, {0}]
    assert calls_of("many", 12) == few


def test_the_caps_of_the_client_hold_over_its_sites(factory, schedd):
    sites = ["a", "b", "c"]
    factory.add_tokens(*sites)
    factory.set_demand(100)

    def write(cap):
        factory.write({s: s for s in sites}, glideins=f"max_total = {cap}", each="max_total = 3")

    write(7)
    for _ in range(3):
        factory.cycle()
        assert len(schedd.jobs) <= 7
    factory.cycle_until(lambda: len(schedd.jobs) == 7)
    write(5)
    factory.cycle()
    assert len(schedd.jobs) == 5
    # A site without a ledger counts by the queue.
    fullest = max(sites, key=lambda site: len(schedd.of(site)))
    (factory.folder / f"state/sites/{fullest}/ledger.json").write_text("{")
    assert f"1 of 3 sites failed. {fullest}: " in factory.cycle(code=1)
    assert len(schedd.jobs) == 5


@pytest.mark.parametrize(
    ("kinds", "top"),
    [
        ({"k": "new", "other": "old"}, ""),
        ({"k": "new"}, ""),
        ({"renamed": "new"}, ""),
        ({"k": None}, 'site = "new"\ntoken_file = "tokens/new.token"'),
    ],
    ids=["kind moved", "site renamed", "both renamed", "moved to the client's own"],
)
def test_glideins_count_for_a_kind_that_has_changed_sites(factory, schedd, kinds, top):
    factory.add_tokens("old", "new")
    factory.set_demand(100)
    factory.write({"k": "old"}, gateway="ce")
    factory.cycle_until(lambda: schedd.counts("old") == (2,))
    schedd.start(schedd.jobs)
    factory.write(kinds, top=top, gateway="ce")
    for _ in range(2):
        factory.cycle()
    assert schedd.counts("old", "new") == (2, 0)
    assert factory.statuses()["old"].total.glideins.running == 2
    schedd.jobs.pop()
    factory.cycle_until(lambda: schedd.counts("new") == (1,))
    assert "Removed" in factory("stop")
    assert not schedd.jobs


def test_a_budget_is_not_refilled_by_renaming_its_site(factory, schedd):
    factory.add_tokens("old", "new")
    factory.set_demand(100)
    each = "max_total = 2\nbudget = { core_hours = 1000 }"
    factory.write({"k": "old"}, each=each)
    factory.cycle_until(lambda: schedd.counts("old") == (2,))
    factory.write({"k": "new"}, each=each)
    for _ in range(3):
        factory.cycle()
    assert not schedd.jobs  # the waiting ones of the old site are cancelled
    assert "charged to another site" in factory.statuses()["new"].problems[0].message
    factory("budget", "--kind=k", "--spent-core-hours=3")
    factory.cycle_until(lambda: schedd.counts("new") == (2,))


def test_one_site_s_fault_stops_no_other_and_sighup_adds_and_drops_sites(
    factory, schedd, monkeypatch, caplog
):
    monkeypatch.setattr(rounds, "PATIENCE", 1)
    caplog.set_level("INFO")
    factory.add_tokens("good", "damaged", "hanging", "added")
    kinds = {site: site for site in ("good", "damaged", "hanging", "tokenless")}
    factory.write(kinds)
    (ledger := factory.folder / "state/sites/damaged/ledger.json").parent.mkdir(parents=True)
    ledger.write_text("{")
    factory.set_demand(100)
    hangs, release = threading.Event(), threading.Event()

    def hang(launch):
        if launch.tag.startswith(tag_prefix("hanging")):
            hangs.set()
            release.wait()

    def running(site):
        status = factory.statuses().get(site)
        return status and status.total and status.total.glideins.running

    def script(reload):
        try:
            eventually(hangs.is_set)
            for _ in range(2):
                eventually(lambda: schedd.counts("good") == (2,))
                schedd.start(schedd.of("good"))
                eventually(lambda: running("good") == 2)
                schedd.remove(schedd.of("good")[:1])
            eventually(lambda: "ledger.json is damaged" in str(factory.statuses().get("damaged")))
        finally:
            release.set()
        ledger.unlink()
        factory.add_tokens("tokenless")
        eventually(lambda: schedd.counts("damaged", "hanging", "tokenless") == (2, 2, 2), 60)
        factory.write({"added": "added", "good": "good"})
        reload()
        eventually(lambda: schedd.counts("added", "hanging") == (2, 0))
        eventually(lambda: "hanging: the last glidein has ended" in caplog.text)

    schedd.before_submit = hang
    factory.while_running(script)


def test_the_log_names_the_site(factory, caplog):
    factory.add_tokens("a", "b")
    factory.write({"a": "a", "b": "b"})
    factory("stop", "--site=b")
    factory.cycle()
    assert "b: problem (stopped)" in caplog.text
    assert "a: problem (stopped)" not in caplog.text


KIND = '[glideins.partitions.k]\ngateway = "condor ce ce:9619"\nsite = "a"\n'


@pytest.mark.parametrize(
    ("top", "tables", "error"),
    [
        ("", '[glideins.partitions.k]\nsite = "a"', "only a kind with `gateway`"),
        ("", KIND.replace('"a"', '"../a"'), "cannot name a gateway site"),
        ("", KIND + "[glideins.sites.b]", r"no kind is of the site in \[glideins.sites.b\]"),
        ("", KIND + "[glideins.budget]\ncore_hours = 5", "cannot share"),
        ("", f'demand_file = "d"\n{KIND}[glideins.partitions.own]', "all of `demand_file`"),
        ('site = "a"', KIND, "names both"),
        ('token_file = "t"', KIND, "set `token_dir`"),
        ("", "".join(KIND.replace(".k]", f".k{n}]") for n in range(200)), "for a site"),
        ("", KIND + 'gateway_token_file = "Bearer eyJh.eyJz.c2ln"', "not a token"),
        ("", KIND + 'gateway_token_file = "eyJh.eyJz.c2ln\\n"', "not a token"),
    ],
    ids=range(10),
)
def test_bad_settings_are_refused(tmp_path, top, tables, error):
    (file := tmp_path / "client.toml").write_text(f'{top}\n[glideins]\ncollector = "c"\n{tables}')
    with pytest.raises(ConfigError, match=error):
        load(ClientSettings, file)
