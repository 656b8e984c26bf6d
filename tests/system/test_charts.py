"""The charts, in real Chromium: by mouse, touch and keyboard, against what the server stores."""

import csv
import re
import time
from contextlib import closing
from datetime import UTC, datetime
from itertools import pairwise

import pytest
from playwright.sync_api import expect

from glideway.common.messages.calls import ReportCall
from glideway.common.messages.report import QueueMetrics, Report, Section
from glideway.server.jobwatch.watched_jobs import WatchedJobs
from glideway.server.settings import ServerSettings
from glideway.server.sites.state import admit
from glideway.server.storage.store import Store
from tests.server.history.support import roll_all
from tests.support import eventually
from tests.system.browser import PageServer, sample

DAY = 86400
PERIODS = {"hour": 3600, "day": DAY, "month": 30 * DAY, "year": 365 * DAY}
METRICS = ["running", "idle", "submitted", "min_idle_time", "avg_idle_time", "max_idle_time"]
SPIKE = range(18 * 60, 23 * 60)  # ages, in seconds
SILENCE = range(5 * 60, 15 * 60)
JOB = "job?site=cedar&cluster=cedar&id=4711"


def report_at(at, interval=60, spike=False):
    n = int(at) // 60 * 7919  # differs from its neighbours', in no order
    waits = (1800, 3600, 7200) if spike else (n % 50, 60 + n % 500, 600 + n % 2000)
    numbers = dict(zip(METRICS, (1000 + n % 997, n % 991, n % 13, *waits), strict=True))
    section = Section(jobs=QueueMetrics(**numbers))
    parts = {"total": section, "partitions": {"main": section}}
    return Report(id=str(at), time=at, interval=interval, **parts)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Has 300 days of one site, with several reports in each step of each period."""
    server = PageServer(tmp_path_factory.mktemp("charts") / "server", "--no-auth")
    server.now = now = int(time.time())
    limits = [(300 * DAY, 50000), (32 * DAY, 5000), (2 * DAY, 290), (4000, 60), (0, 0)]
    server.sent = [
        report_at(now - age, interval, age in SPIKE)
        for (oldest, interval), (newest, _) in pairwise(limits)
        for age in range(oldest, newest, -interval)
        if age not in SILENCE
    ]
    server.job = sample["watched_job"](now).watched[0]
    entries = [admit(None, ReportCall("cedar", r), now, ServerSettings()) for r in server.sent]
    with closing(Store(server.state_dir)) as store:
        store.append(entries[:-10], now)
        roll_all(store)
        store.append(entries[-10:], now)  # these wait for their roll-up
        WatchedJobs(DAY).add(store, "cedar", sample["watched_job"](now), now)
    yield server.start()
    server.kill()


def visit(page, server, span="hour"):
    page.goto(f"{server.pages}site?name=cedar&span={span}")


def place_of(page, at, chart=0):
    """Returns the point of the screen where a chart shows a time."""
    plot = page.locator(".plot > svg").nth(chart)
    plot.evaluate("plot => plot.scrollIntoView({block: 'center'})")
    since, until = page.locator(".panel").evaluate("p => [+p.dataset.since, +p.dataset.until]")
    box = plot.bounding_box()
    return box["x"] + box["width"] * (at - since) / (until - since), box["y"] + box["height"] / 2


def readout(page):
    """Returns the time that all charts show, and their values."""
    times, values = page.evaluate(
        "['.when', '.value'].map(s => [...document.querySelectorAll(s)].map(e => e.textContent))"
    )
    assert len(set(times)) == 1
    return times[0], values


def as_number(text):
    """Reads "1,234" or "5m 03s"."""
    units = {"": 1, "s": 1, "m": 60, "h": 3600}
    return sum(int(n) * units[u] for n, u in re.findall(r"(\d+)([hms]?)", text.replace(",", "")))


def combined(reports):
    values = {name: [getattr(each.total.jobs, name) for each in reports] for name in METRICS}
    return [sum(of) if name == "submitted" else max(of) for name, of in values.items()]


def day(at):
    return f"{datetime.fromtimestamp(at, UTC):%-d %b}"


def clock(at, form="%T"):
    return f"{datetime.fromtimestamp(at, UTC):{form}}"


def label_of(at):
    return f"{day(at)} {clock(at)} UTC"


def downloaded(page):
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the data as CSV").click()
    header, *rows = csv.reader(download.value.path().read_text().splitlines())
    return download.value.suggested_filename, header, rows


def seconds(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize(
    ("span", "step", "meaning"),
    [
        ("hour", 1, "At each report"),
        ("day", 600, "The highest in 10 minutes"),
        ("month", 4 * 3600, "The highest in 4 hours"),
        ("year", 2 * DAY, "The highest in 2 days"),
    ],
)
def test_what_is_read_off_a_chart_is_what_is_stored(server, page, span, step, meaning):
    def stored(start):
        return combined([each for each in server.sent if start <= each.time < start + step])

    page.set_viewport_size({"width": 1280, "height": 900})
    visit(page, server, span)
    expect(page.locator(".meaning").first).to_have_text(meaning)
    expect(page.locator(".notes")).to_contain_text(clock(server.sent[0].time, "begins on %F %R"))
    for part in 0.35, 0.5, 0.65:
        wanted = server.now - part * PERIODS[span]
        start = min(server.sent, key=lambda each: abs(each.time - wanted)).time // step * step
        page.mouse.move(*place_of(page, start + step / 2))
        when, values = readout(page)
        assert when.startswith(day(start))
        assert span == "year" or when.split()[2] == clock(start, "%T" if step == 1 else "%R")
        assert list(map(as_number, values)) == stored(start)

    headlines = page.locator(".headline").all_text_contents()
    assert headlines[3:] == ["peak 30m", "peak 1h", "peak 2h"]

    name, header, rows = downloaded(page)
    assert (name, header[-2]) == (f"queue-cedar-{span}.csv", "Average idle time (seconds)")
    assert len(rows) > 30
    for row in rows:
        assert list(map(int, row[-6:])) == stored(seconds(row[0]))
    assert max(int(row[-2]) for row in rows) == 3600


def test_the_mouse_reads_a_gap_as_no_data_and_takes_the_readout_away(server, page):
    visit(page, server)
    lines = page.locator(".chart path.line")
    assert [line.get_attribute("d").count("M") for line in lines.all()] == [2] * 6
    page.mouse.move(*place_of(page, server.now - 600, chart=4))
    when, values = readout(page)
    after = next(each.time for each in server.sent if each.time > server.now - 600)
    assert (when.endswith(f"{clock(after)} UTC"), values) == (True, ["no data"] * 6)
    assert page.locator(".marker.shown").count() == 0
    page.mouse.move(1, 1)
    assert readout(page) == ("", [""] * 6)
    expect(page.locator(".meaning").first).to_be_visible()


def test_the_keyboard_walks_over_points_and_gaps_and_is_spoken(server, page):
    visit(page, server)
    page.get_by_role("link", name="Download the data as CSV").focus()
    page.keyboard.press("Tab")
    running = page.get_by_role("slider", name="Running")
    expect(running).to_be_focused()
    expect(running).to_have_attribute("aria-valuetext", re.compile(r"peak 1,\d\d\d"))
    recent = [each for each in server.sent if each.time > server.now - SILENCE.start]
    scrolled = page.evaluate("scrollY")
    for key, each in zip(["End"] + ["ArrowLeft"] * 9, reversed(recent), strict=False):
        page.keyboard.press(key)
        spoken = f"{each.total.jobs.running:,}, {label_of(each.time)}"
        expect(running).to_have_attribute("aria-valuetext", spoken)
    page.keyboard.press("ArrowLeft")
    expect(running).to_have_attribute("aria-valuetext", re.compile("no data, .* to "))
    page.keyboard.press("ArrowRight")
    assert readout(page)[0] == label_of(recent[0].time)
    page.keyboard.press("Escape")
    assert readout(page) == ("", [""] * 6)
    assert page.evaluate("scrollY") == scrolled

    visit(page, server, "year")
    running.press("Home")
    assert readout(page)[0].startswith(day(server.sent[0].time // (2 * DAY) * 2 * DAY))


def test_the_readout_and_the_focus_outlast_a_refresh(server, page):
    now = int(time.time())
    server.send("oak", report_at(now - 120))
    page.goto(server.pages + "site?name=oak")
    idle = page.get_by_role("slider", name="Idle", exact=True)
    idle.press("End")
    before = readout(page)
    assert before[0] == label_of(now - 120)
    server.send("oak", report_at(now - 60, spike=True))
    expect(page.locator(".headline").nth(4)).to_have_text("peak 1h")
    assert readout(page) == before
    expect(idle).to_be_focused()
    page.keyboard.press("ArrowRight")
    assert readout(page)[1][4] == "1h"


def drag(page, start, end):
    screen = page.context.new_cdp_session(page)
    for n in range(9):
        x, y = (a + (b - a) * n / 8 for a, b in zip(start, end, strict=True))
        kind = "touchMove" if n else "touchStart"
        screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y}]})
    screen.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def test_a_finger_reads_sideways_and_scrolls_up_and_down(server, phone):
    visit(phone, server)
    one, other = server.sent[-30], server.sent[-12]
    when = phone.locator(".when").first
    phone.touchscreen.tap(*place_of(phone, one.time))
    expect(when).to_have_text(label_of(one.time))
    assert list(map(as_number, readout(phone)[1])) == combined([one])
    drag(phone, place_of(phone, one.time), place_of(phone, other.time))
    expect(when).to_have_text(label_of(other.time))

    x, y = place_of(phone, one.time)
    scrolled = phone.evaluate("scrollY")
    drag(phone, (x, y), (x, y - 200))
    eventually(lambda: phone.evaluate("scrollY") > scrolled + 100)
    assert readout(phone)[0] == label_of(other.time)


def test_a_tap_elsewhere_takes_the_readout_away(server, phone):
    visit(phone, server)
    phone.touchscreen.tap(*place_of(phone, server.now - 600))
    expect(phone.locator(".value").first).to_have_text("no data")
    phone.locator(".chart .title").first.tap()
    expect(phone.locator(".value").first).to_be_empty()


@pytest.mark.parametrize(
    ("screen", "action"), [("phone", "tap"), ("page", "click"), ("page", "press")]
)
def test_another_period_or_partition_keeps_the_place(server, request, screen, action):
    page = request.getfixturevalue(screen)
    page.set_viewport_size({"width": page.viewport_size["width"], "height": 400})
    visit(page, server)
    for name, address in ("Month", "span=month"), ("main", "partition=main&span=month"):
        link = page.get_by_role("link", name=name, exact=True)
        link.evaluate("link => scrollBy(0, link.getBoundingClientRect().top - 120)")
        assert page.evaluate("scrollY") > 0
        link.press("Enter") if action == "press" else getattr(link, action)()
        page.wait_for_url(f"**/*{address}")
        expect(link).to_be_focused()
        expect(link).to_have_attribute("aria-current", "true")
        assert link.bounding_box()["y"] == pytest.approx(120, abs=2)


@pytest.mark.parametrize(
    ("path", "tick"),
    [
        ("site?name=cedar", r"\d\d:(00|15|30|45)|\d+ \w{3}"),
        ("site?name=cedar&span=day", r"(06|12|18):00|\d+ \w{3}"),
        ("site?name=cedar&span=month", r"\d+ \w{3}"),
        ("site?name=cedar&span=year", r"\d{4}|Apr|Jul|Oct"),
        (JOB, r"\d\d:(00|15|30|45)|\d+ \w{3}"),
    ],
    ids=[*PERIODS, "job"],
)
def test_ticks_are_round_and_fit_a_phone(server, phone, path, tick):
    phone.goto(server.pages + path)
    assert phone.evaluate("document.documentElement.scrollWidth") <= 360
    charts = phone.locator(".chart").evaluate_all(
        """charts => charts.map(chart => [chart, ...chart.querySelectorAll("text")]
        .map(e => Object.assign(e.getBoundingClientRect().toJSON(),
                                {kind: e.classList[0], text: e.textContent}))
        .filter(box => box.width))"""
    )
    assert len(charts) == 6
    for card, *labels in charts:
        assert all(card["left"] < b["left"] and b["right"] < card["right"] for b in labels)
        zone, *times = [box for box in labels if box["kind"] != "value-tick"]
        assert (zone["text"], len(times) >= 3, len(labels) - len(times) >= 3) == ("UTC", True, True)
        assert all(re.fullmatch(tick, box["text"]) for box in times)
        assert all(one["right"] < other["left"] for one, other in pairwise([zone, *times]))


def test_a_jobs_charts_have_a_readout_and_csv(server, page):
    visit(page, server)
    page.get_by_role("link", name="4711").click()
    expect(page.locator(".tiles")).to_contain_text("80% 6.4 of 8 on average")
    samples = server.job.samples
    page.mouse.move(*place_of(page, samples[10].time))
    used = ["0.9", "8", "1.9 GB", "32 GB", "0", "1", "0 MB", "86 MB", "9.8 kB"]
    assert readout(page) == (label_of(samples[10].time), [v.replace(" ", "\xa0") for v in used])
    spoken = f"Used 0.9, Requested 8, {label_of(samples[10].time)}"
    expect(page.get_by_role("slider", name="CPUs")).to_have_attribute("aria-valuetext", spoken)
    _, header, rows = downloaded(page)
    assert header[:4] == ["Time (UTC)", "CPUs: Used", "CPUs: Requested", "Memory: Used (MB)"]
    found = [(seconds(row[0]), float(row[1]), float(row[3])) for row in rows]
    assert found == [(each.time, each.cpus, each.memory_mb) for each in samples]
