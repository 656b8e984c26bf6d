"""Sets what crossed the links, and what the queues saw, against what the server and Carbon hold."""

import contextlib
import itertools
import json
from collections import Counter
from typing import NamedTuple

from glideway.common.messages.report import Report
from tests.faults.world import MAX_IDLE, MAX_TOTAL, wait_for


class Exchange(NamedTuple):
    report: dict
    receipt: dict


def _messages(stream):
    """The JSON in one direction of a connection, by POST or by WebSocket."""
    head, _, rest = bytes(stream).partition(b"\r\n\r\n")
    for body in _frames(rest) if b"websocket" in head.lower() else [rest]:
        with contextlib.suppress(ValueError):  # a ping, or cut off
            if isinstance(message := json.loads(body), dict):
                yield message


def _frames(data):
    at = 0
    while at + 2 <= len(data):
        masked, length = divmod(data[at + 1], 128)
        extra = {126: 2, 127: 8}.get(length, 0)
        length = int.from_bytes(data[at + 2 : at + 2 + extra]) if extra else length
        start = at + 2 + extra + 4 * masked
        mask, at = data[start - 4 : start] if masked else b"\0", start + length
        key = bytes(itertools.islice(itertools.cycle(mask), len(body := data[start:at])))
        yield (int.from_bytes(body) ^ int.from_bytes(key)).to_bytes(len(body))


def _exchanges(sent, answered):
    results = {m["id"]: m["result"] for m in _messages(answered) if "result" in m}
    return [
        Exchange(call["params"]["report"], results[call["id"]])
        for call in _messages(sent)
        if call["method"] == "report" and call["id"] in results
    ]


def acknowledged(site):
    """Each report for which the server put a receipt on the wire."""
    found = []
    for number, (sent, answered) in enumerate(list(site.relay.transcripts)):
        if site.parsed.get(number, [None])[0] != (size := len(answered)):
            site.parsed[number] = size, _exchanges(sent, answered[:size])
        found += site.parsed[number][1]
    return found


def await_reports(*sites, count=2):
    """Until each site has had so many more good readings acknowledged."""

    def good(site):
        return len({each.report["id"] for each in acknowledged(site) if each.report.get("total")})

    for site, goal in [(site, good(site) + count) for site in sites]:
        wait_for(f"reports of {site.name}", lambda site=site, goal=goal: good(site) >= goal)


def _history(world, site):
    reports = []
    while page := world.call(
        "history", list[Report], site=site.name, since=reports[-1].time if reports else 0
    ):
        reports += page
    return reports


def _points(world, site):
    rows = [line.split() for line in list(world.carbon.lines) if f".{site.name}." in line]
    return {(float(value), int(time)) for _, value, time in rows}


def _count_site(world, site):
    receipts, stored = acknowledged(site), _history(world, site)
    ids, acked = Counter(report.id for report in stored), {each.report["id"] for each in receipts}
    as_new = Counter(each.report["id"] for each in receipts if not each.receipt.get("duplicate"))
    due = [(r.total.glideins.submitted, int(r.time)) for r in stored if r.total]
    points, counted = _points(world, site), sum(submitted for submitted, _ in due)
    with site.queue_database() as database:
        fills = database.execute("SELECT total, idle FROM audit").fetchall()
    seen = {
        "reports acknowledged": len(acked),
        "repeats that the server knew": len(receipts) - as_new.total(),
        "glideins submitted": len(fills),
        "glideins that filled a cap": sum(t == MAX_TOTAL or i == MAX_IDLE for t, i in fills),
    }
    harm = {
        "acknowledged reports lost": len(acked - ids.keys()),
        "reports missing in Carbon": sum(point not in points for point in due),
        "reports counted twice": sum(n - 1 for n in (ids | as_new).values()),
        "points in Carbon without a report": len(points - set(due)),
        "submissions lost": max(0, len(fills) - counted),
        "submissions counted twice": max(0, counted - len(fills)),
        "glideins over a cap": sum(t > MAX_TOTAL or i > MAX_IDLE for t, i in fills),
    }
    return seen, harm


def settle(world):
    """Lets all that is under way arrive, and ends the clients."""
    world.set_demand(0)

    def is_quiet(site):
        """Its last two readings saw no submission, and decided on none."""
        last = [each.report for each in acknowledged(site)[-2:]]
        return all(
            report.get("total")
            and not report["total"]["glideins"]["submitted"]
            and not any(decision["start"] for decision in report["decisions"])
            for report in last
        )

    await_reports(*world.sites, count=4)
    for site in world.sites:
        wait_for(f"{site.name} to be quiet", lambda site=site: is_quiet(site))
        site.kill()
    with contextlib.suppress(AssertionError):  # then the count shows it
        wait_for("Carbon", lambda: not count(world)[1]["reports missing in Carbon"])


def count(world):
    """What happened, and the harm done."""
    seen, harm = Counter(), Counter()
    for site in world.sites:
        site_seen, site_harm = _count_site(world, site)
        seen.update(site_seen)
        harm.update(site_harm)
    harm["tracebacks"] = sum("Traceback" in line for part in world.parts for line in part.log)
    return seen, harm
