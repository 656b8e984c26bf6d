"""Every query of deploy/grafana/, on real Graphite with deploy/'s settings, fed by our sink."""

import contextlib
import json
import math
import re
import subprocess
import sys

import pytest
import yaml

from glideway.common.config.units import parse_address
from glideway.common.messages.names import escape
from glideway.common.messages.usage import UsageQuery
from glideway.server.settings import ServerSettings
from glideway.server.sinks.graphite.sink import GraphiteSink
from glideway.server.sinks.usage import UsageFeed
from glideway.server.storage.store import Store
from tests.server.sinks.support import UsageBook, append, report
from tests.support import ROOT, eventually
from tests.system import grafana_pool as pool
from tests.system.grafana import ALL, DASHBOARDS, FOLDER, Grafana, panel, schema_errors, variables
from tests.system.grafana_pool import END, MINUTES, PARTITIONS, SITES, START, TODAY, level
from tests.system.graphite import deployed  # noqa: F401

DAY = 86400
CEDAR, PARIS, NUMBERED = SITES
TROUBLED = {"prefix": "with.dots"}
OUTAGE = range(6, 15)  # of PARIS in the troubled pool, where NUMBERED ends as it begins
HEARD = {CEDAR: MINUTES, PARIS: sorted({*MINUTES} - {*OUTAGE}), NUMBERED: range(-1, OUTAGE[0])}
DEMAND_TIMES = range(START, END, 10)
JOB = {"site": CEDAR, "cluster": "alpha", "job": "101"}
DAILY_SHARES = "Completed share of glideins"
VIEWS = {  # since, width, scope, sites, partitions
    "10s": (START + 200, 10_000, "jobs", ALL, ALL),
    "10s-merged": (START + 200, 5, "glideins", [PARIS, NUMBERED], PARTITIONS),
    "between-archives": ("-6h", 1000, "jobs", [PARIS], ALL),
    "1m-merged": (START - DAY, 7, "jobs", [NUMBERED], PARTITIONS[1:]),
    "10m-merged": (START - 8 * DAY, 7, "glideins", ALL, PARTITIONS[:1]),
    "2h-merged": (START - 40 * DAY, 7, "jobs", [CEDAR, PARIS], ALL),
}


def send(graphite, folder, prefix, reports, demand_times=()):
    carbon = parse_address(graphite.carbon.address)
    sink = GraphiteSink(ServerSettings(state_dir=folder, prefix=prefix, carbon=carbon))
    with contextlib.closing(Store(folder)) as store, contextlib.closing(sink):
        for site, own in reports.items():
            append(store, site, *own)
        sink.send(store.reports_after(0, 1000))
        for at in demand_times:
            sink.send_demand(pool.demand(at), at)


@pytest.fixture(scope="module")
def book(deployed, tmp_path_factory):  # noqa: F811
    """The usage, which Graphite has been sent in two rounds a minute apart."""
    sink = GraphiteSink(ServerSettings(carbon=parse_address(deployed.carbon.address)))
    store = Store(tmp_path_factory.mktemp("usage"))
    with contextlib.closing(store), contextlib.closing(sink):
        book = UsageBook(store)
        feed = UsageFeed(store, book.totals)
        for now, records in zip((START, START + 60), pool.usage_rounds(), strict=True):
            for site, record in records:
                book.add(site, record, now)
            sink.send_usage(feed.updates(now), now)
        yield book


@pytest.fixture(scope="module")
def grafana(deployed, book, tmp_path_factory):  # noqa: F811
    steady = {site: [pool.site_report(site, minute) for minute in MINUTES] for site in SITES}
    steady[CEDAR][-1] = pool.jobs_report()
    troubled = {site: [pool.site_report(site, at, []) for at in HEARD[site]] for site in SITES}
    known = [at for at in DEMAND_TIMES if (at - START) // 60 not in OUTAGE]
    send(deployed, tmp_path_factory.mktemp("steady"), "glideway", steady, DEMAND_TIMES)
    send(deployed, tmp_path_factory.mktemp("troubled"), TROUBLED["prefix"], troubled, known)
    # Carbon writes its cache out in rounds. The second marker's round follows all of the above.
    for marker in ("first", "second"):
        send(deployed, tmp_path_factory.mktemp(marker), marker, {CEDAR: [report()]})
        eventually((deployed.folder / "whisper" / "stats" / "gauges" / marker).exists, timeout=60)
    return Grafana(deployed.web.port)


# An expectation is a way to read a series, and what that must give.
def always(values):
    """The one value of a level."""
    known = [value for value in values if value is not None]
    assert min(known) == pytest.approx(max(known))
    return known[0]


def over_known(function):
    return lambda values: function([value for value in values if value is not None])


highest, lowest, summed = over_known(max), over_known(min), over_known(sum)
REDUCERS = {"last": lambda values: values[-1], "lastNotNull": over_known(lambda known: known[-1])}
SHOWN = None  # a stat panel, read by its own reducer


def queue_panels(sites, scope):
    def total(metric):
        return sum(level(site, "total", metric) for site in sites)

    def resource(name):
        return {
            "total": (always, total(f"capacity.{name}.total")),
            "free": (always, total(f"capacity.{name}.free")),
            "requested by running": (always, total(f"{scope}.requested.running.{name}")),
            "requested by idle": (always, total(f"{scope}.requested.idle.{name}")),
        }

    states = {state: total(f"{scope}.{state}") for state in ("running", "idle", "held")}
    submitted = total(f"{scope}.submitted") * len(pool.BUSY_MINUTES)
    longest = max(level(site, "total", f"{scope}.max_idle_time") for site in sites)
    return {
        **{f"{state.title()} now": {state: (SHOWN, count)} for state, count in states.items()},
        "Longest wait now": {"longest": (SHOWN, longest)},
        "Free CPUs now": {"free": (SHOWN, total("capacity.cpus.free"))},
        "Submitted in this range": {"submitted": (SHOWN, submitted)},
        "Queue": {state: (always, count) for state, count in states.items()},
        "CPUs": resource("cpus"),
        "Memory": resource("memory_mb"),
        "GPUs": resource("gpus"),
    }


def compared_panels(what, sections, scope):
    def each(read, metric, times=1, plus=0):
        return {
            escape(name): (read, level(*section, metric) * times + plus)
            for name, section in sections.items()
        }

    return {
        f"Running by {what}": each(always, f"{scope}.running"),
        f"Idle by {what}": each(always, f"{scope}.idle"),
        f"Held by {what}": each(always, f"{scope}.held"),
        f"Longest wait by {what}": each(highest, f"{scope}.max_idle_time", plus=pool.SWING),
        f"Free CPUs by {what}": each(always, "capacity.cpus.free"),
        f"Submitted by {what}": each(summed, f"{scope}.submitted", times=len(pool.BUSY_MINUTES)),
    }


def pool_panels(sites):
    def demand(metric):
        return always, level("pool", "demand", metric)

    def glideins(state):
        return always, sum(level(site, "total", f"glideins.{state}") for site in sites)

    return {
        "Pool demand and glideins": {
            "idle jobs": demand("idle_jobs"),
            "idle jobs that no site can run": demand("unservable_jobs"),
            "waiting glideins": glideins("idle"),
            "running glideins": glideins("running"),
        },
        "Pool CPUs and GPUs": {
            "CPUs requested": demand("idle_cpus"),
            "CPUs free": demand("free_cpus"),
            "GPUs requested": demand("idle_gpus"),
            "GPUs free": demand("free_gpus"),
        },
        "Longest wait in the pool": {
            "longest": (highest, level("pool", "demand", "max_idle_time") + pool.SWING)
        },
    }


def overview_panels(scope, sites, _partitions):
    return {
        "Sites": {escape(site): (SHOWN, 1) for site in sites},
        **queue_panels(sites, scope),
        **pool_panels(sites),
        **compared_panels("site", {site: (site, "total") for site in sites}, scope),
    }


def site_panels(scope, sites, partitions):
    site = sites[0]
    submitted = level(site, "total", f"{scope}.submitted") * len(pool.BUSY_MINUTES)
    return {
        **queue_panels([site], scope),
        **compared_panels("partition", {name: (site, name) for name in partitions}, scope),
        "Waiting times": {
            "longest": (highest, level(site, "total", f"{scope}.max_idle_time") + pool.SWING),
            "mean": (always, level(site, "total", f"{scope}.avg_idle_time")),
            "shortest": (lowest, level(site, "total", f"{scope}.min_idle_time") - pool.SWING),
        },
        "Submitted": {escape(site): (summed, submitted)},
        "Useful share of glideins": {"useful": (always, 0.75)},
        **budget_panels(site),
    }


def budget_panels(site):
    def amount(unit, name, kind=None):
        return getattr(pool.budget(site, kind, unit), name)

    words, kind = {"core_hours": "core-hours", "gpu_hours": "GPU-hours"}, pool.KINDS[1]
    first = min(amount(unit, "runs_out", each) for unit in words for each in pool.KINDS)
    return {
        **{f"Budget left in {w}": {"left": (SHOWN, amount(u, "left"))} for u, w in words.items()},
        "Budget runs out": {"runs out": (SHOWN, 1000 * first)},
        **{
            f"Budget in {w}": {name: (always, amount(unit, name)) for name in pool.AMOUNTS}
            for unit, w in words.items()
        },
        "Budget left by kind": {
            f"{escape(kind)}.{unit}": (always, amount(unit, "left", kind)) for unit in words
        },
    }


def job_panels(*_):
    return {
        "CPU efficiency": {"efficiency": (SHOWN, 0.75)},
        "Peak memory": {"peak": (SHOWN, 3 * pool.PEAK)},
        "GPU efficiency": {"efficiency": (SHOWN, 0.25)},
        "CPUs": {"used": (always, 9), "requested": (always, 12)},
        "Memory": {"used": (highest, 3 * pool.PEAK), "requested": (always, 24_000)},
        "CPUs by node": {escape(node): (always, 3 * share) for node, share in pool.NODES.items()},
        "I/O": {"read": (always, 600), "written": (always, 210)},
        "GPUs": {"used": (always, 1.5), "requested": (always, 6)},
        "GPU memory": {"used": (always, 1800)},
    }


EXPECTED = {"overview": overview_panels, "site": site_panels, "job": job_panels}


def escaped(names):
    return names if names == ALL else [escape(name) for name in names]


def values(points):
    return [value for _, value in points]


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("page", EXPECTED)
def test_every_query_gives_the_expected_values(grafana, page, view):
    since, width, scope, site_choice, partition_choice = VIEWS[view]
    sites = list(SITES) if site_choice == ALL else site_choice
    partitions = PARTITIONS if partition_choice == ALL else partition_choice
    site = escaped(site_choice) if page == "overview" else escape(sites[0])
    chosen = {"site": site, "scope": scope, "partition": escaped(partition_choice)}
    expected = EXPECTED[page](scope, sites, partitions)
    titles = [each["title"] for each in DASHBOARDS[page]["panels"]]
    assert sorted(title for title in titles if title != DAILY_SHARES) == sorted(expected)

    for title, series in expected.items():
        shown = panel(page, title)
        assert len(shown["targets"]) in (1, len(series)), f"a query of {title} has no expectation"
        # Grafana puts a panel's own range in place of the dashboard's.
        window = (END - 300, END) if shown.get("timeFrom") == "5m" else (since, END, width)
        drawn = grafana.draw(page, title, JOB if page == "job" else chosen, *window)
        assert drawn.keys() == series.keys(), title
        for legend, (read, wanted) in series.items():
            read = read or REDUCERS[shown["options"]["reduceOptions"]["calcs"][0]]
            assert read(values(drawn[legend])) == pytest.approx(wanted), (title, legend)
            if view == "10s" and page != "job":
                assert None not in values(drawn[legend]), (title, legend)


@pytest.mark.parametrize(
    ("since", "until", "sites"),
    [
        (TODAY - 30 * DAY - 1, END, list(SITES)),
        (TODAY - 20 * DAY, TODAY - 8 * DAY - 1, [CEDAR]),
        (TODAY - 9 * DAY - 3600, TODAY - 2 * DAY, [PARIS, NUMBERED]),
        (TODAY - 700 * DAY, END, list(SITES)),
    ],
    ids=["a-month", "from-midnight", "until-midnight", "years"],
)
def test_the_usage_is_that_of_the_days_that_begin_in_the_range(grafana, book, since, until, sites):
    days = UsageQuery(math.ceil(since / DAY) * DAY, math.ceil(until / DAY) * DAY)
    rows = [row for row in book.rows(days, END) if row.site in sites]

    def hours(metric):
        return sum(getattr(row, f"{metric}_hours") for row in rows)

    def by_site(metric):
        return {escape(row.site): getattr(row, f"{metric}_hours") for row in rows}

    parts = ("completed", "killed", "starting", "idle", "unknown")
    expected = {
        "Charged core-hours": {"hours": hours("charged_core")},
        "Charged GPU-hours": {"hours": hours("charged_gpu")},
        "Busy core-hours": {"hours": hours("busy_core")},
        "Completed core-hours": {"hours": hours("completed_core")},
        "Killed core-hours": {"hours": hours("killed_core")},
        "Completed share": {"completed": hours("completed_core") / hours("charged_core")},
        "Where the core-hours went": {part: hours(f"{part}_core") for part in parts},
        "Charged core-hours by site": by_site("charged_core"),
        "Charged GPU-hours by site": by_site("charged_gpu"),
        "Completed core-hours by site": by_site("completed_core"),
    }
    assert [each["title"] for each in DASHBOARDS["usage"]["panels"]] == list(expected)
    for title, wanted in expected.items():
        if panel("usage", title)["type"] == "stat":
            read, window = REDUCERS["lastNotNull"], (since, until, 5)
        else:  # bars begin after the range's start, and include its end
            read, window = summed, (int(days.since) - 1, min(END, int(days.until) - 1))
        drawn = grafana.draw("usage", title, {"site": escaped(sites)}, *window)
        found = {legend: read(values(points)) for legend, points in drawn.items()}
        assert found == pytest.approx(wanted, abs=0.001), title


def test_a_range_in_which_no_day_begins_has_unknown_hours(grafana):
    evening = TODAY - 3 * DAY - 7200
    for title in ("Charged core-hours", "Completed share"):
        drawn = grafana.draw("usage", title, {}, evening, evening + 3600)
        assert {value for points in drawn.values() for value in values(points)} <= {None}


def test_the_completed_share_stands_beside_the_busy_one(grafana):
    drawn = grafana.draw("site", DAILY_SHARES, {"site": CEDAR}, END - 14 * DAY, END)
    known = {name: [v for v in values(each) if v is not None] for name, each in drawn.items()}
    assert known == {"busy": [0.75] * 3, "completed": [0.5] * 3}  # a day without hours has none


@pytest.mark.usefixtures("grafana")
def test_a_corrected_total_stays_corrected_in_the_coarsest_archive(deployed, book):  # noqa: F811
    path = f"stats.gauges.glideway.{CEDAR}.total.glideins.usage.charged_core_hours"
    (row,) = book.rows(UsageQuery(site=CEDAR), END)
    before, after = values(deployed.points(path, since=START - DAY))
    assert before > after == row.charged_core_hours
    assert values(deployed.points(path, since=START - 40 * DAY)) == [after]


def test_every_variable_lists_what_exists(grafana):
    sites = set(escaped(SITES))
    expected = {
        ("overview", "site"): sites,
        ("site", "site"): sites,
        ("site", "partition"): set(escaped(PARTITIONS)),
        ("usage", "site"): sites,
        ("job", "site"): sites,
        ("job", "cluster"): {"alpha", "beta"},
        ("job", "job"): {"101", "1010"},
    }
    assert expected == {
        (page, name): grafana.options(page, name, JOB, START, END)
        for page in DASHBOARDS
        for name, variable in variables(page).items()
        if variable["type"] == "query"
    }


@pytest.mark.parametrize("since", [START + 100, START - DAY], ids=["10s", "1m"])
@pytest.mark.parametrize("hold", ["2min", "6min"])
def test_a_silent_site_is_a_gap_and_leaves_the_sum_once_the_hold_is_over(grafana, since, hold):
    by_site = grafana.draw("overview", "Idle by site", TROUBLED | {"hold": hold}, since, END)
    total = grafana.draw("overview", "Queue", TROUBLED | {"hold": hold}, since, END)["idle"]
    step = total[1][0] - total[0][0]

    def idle(site, at):
        ages = [at - (START + 60 * minute + SITES[site]) // step * step for minute in HEARD[site]]
        if any(0 <= age < 60 * int(hold.removesuffix("min")) for age in ages):
            return level(site, "total", "jobs.idle")
        return None

    for site in SITES:
        assert by_site[escape(site)] == [(at, idle(site, at)) for at, _ in total]
    assert total == [(at, sum(idle(site, at) or 0 for site in SITES) or None) for at, _ in total]
    assert idle(PARIS, START + 60 * OUTAGE[-1]) is idle(NUMBERED, END) is None


def test_a_demand_that_is_too_old_is_a_gap(grafana):
    drawn = grafana.draw("overview", "Pool demand and glideins", TROUBLED, START, END)
    unknown = [at for at, value in drawn["idle jobs"] if value is None]
    assert unknown == list(range(START + 60 * OUTAGE.start, START + 60 * OUTAGE.stop, 10))


def test_a_silent_site_is_a_gap_in_old_archives_too(grafana):
    drawn = grafana.draw("overview", "Idle by site", TROUBLED, START - 8 * DAY, END + 600)
    assert values(drawn[NUMBERED][-3:]) == [level(NUMBERED, "total", "jobs.idle"), None, None]


def test_the_present_leaves_silent_sites_out_and_names_them(grafana):
    def last(page, title, **chosen):
        drawn = grafana.draw(page, title, TROUBLED | chosen, END - 420, END - 300)
        return {legend: points[-1][1] for legend, points in drawn.items()}

    assert last("overview", "Sites") == {CEDAR: 1, escape(PARIS): 0, NUMBERED: 0}
    assert last("overview", "Idle now") == {"idle": level(CEDAR, "total", "jobs.idle")}
    assert last("site", "Idle now", site=NUMBERED) == {"idle": None}


@pytest.mark.parametrize(
    ("site", "since", "minutes"),
    [(CEDAR, START + 599, 10), (PARIS, START, 12), (PARIS, START - 40 * DAY, 12)],
    ids=["from-the-first-step", "across-an-outage", "across-an-outage-zoomed-out"],
)
def test_no_submission_is_lost(grafana, site, since, minutes):
    chosen = TROUBLED | {"site": escape(site)}
    drawn = grafana.draw("site", "Submitted in this range", chosen, since, END, width=3)
    assert highest(values(drawn["submitted"])) == minutes * level(site, "total", "jobs.submitted")


def test_the_dashboards_pass_the_schema_and_broken_ones_do_not(tmp_path):
    faults = {
        "unknown_key": ('"graphTooltip"', '"graphToolTip"'),
        "variable": ('"type": "textbox"', '"type": "text"'),
        "position": ('"h": 8', '"h": "8"'),
        "chart_option": ('"placement": "bottom"', '"placement": "below"'),
        "chart_style": ('"spanNulls"', '"spanNull"'),
        "stat_option": ('"graphMode": "none"', '"graphMode": "off"'),
    }
    text = json.dumps(DASHBOARDS["job"])
    broken = {name: json.loads(text.replace(*fault, 1)) for name, fault in faults.items()}
    errors = schema_errors(DASHBOARDS | broken, tmp_path)
    assert errors.keys() == broken.keys(), errors


def test_links_and_provisioning_lead_to_what_exists():
    provisioned = (FOLDER / "provisioning" / "datasources" / "glideway.yml").read_text()
    (source,) = yaml.safe_load(provisioned)["datasources"]
    pages = {dashboard["uid"]: page for page, dashboard in DASHBOARDS.items()}
    for page, dashboard in DASHBOARDS.items():
        assert variables(page)["datasource"]["current"]["value"] == source["uid"]
        links = re.findall(r'"/d/([\w-]+)\?([^"]*)', json.dumps(dashboard))
        assert {pages[uid] for uid, _ in links} == DASHBOARDS.keys() - {page}
        for uid, query in links:
            passed = set(re.findall(r"(\w+):queryparam", query))
            assert passed <= variables(page).keys() & variables(pages[uid]).keys()


def test_the_files_are_what_the_script_writes(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts" / "dashboards", tmp_path], check=True)
    assert {file.stem: json.loads(file.read_text()) for file in tmp_path.iterdir()} == DASHBOARDS
