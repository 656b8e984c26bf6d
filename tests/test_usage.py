"""Records from real glideins on `local` to `glideway usage`, with each process killed."""

import pytest

from tests.support import eventually, glideway, glideway_json
from tests.test_glideins import server, site  # noqa: F401

# ruff: noqa: F811


def total(*flags):
    rows = glideway_json("usage", *flags)["rows"]
    return rows[0] if rows else {"glideins": 0}


def test_each_glidein_is_counted_once(site, server, start_daemon):
    def ran():
        jobs = glideway_json("local", "list", *site.flags)["jobs"]
        return [job for job in jobs if job["started_at"]]

    remote = ["--server", server.url]
    client = start_daemon("client", *site.flags)
    site.set_demand(100)
    eventually(lambda: total(*remote)["glideins"] == total(*site.flags)["glideins"] == 2, 60)

    # The first two end while the server is down, and the client dies with their records unsent.
    server.kill()
    first = [job["id"] for job in ran()]
    glideway("local", "cancel", *first, *site.flags)
    eventually(lambda: total(*site.flags)["glideins"] == 4, 60)
    client.kill()

    glideway("stop", *site.flags)
    eventually(lambda: site.glideins() == (0, 0), 60)
    unsure = glideway("usage", *site.flags)
    assert "no end is recorded for 2 glideins" in unsure.stderr
    assert "are estimates" in unsure.stdout

    server.start()
    spool = (site.folder / "cedar/client.db").read_bytes()
    glideway("client", *site.flags, "--dry-run")
    assert (site.folder / "cedar/client.db").read_bytes() == spool
    assert total(*remote)["glideins"] == 2

    def delivered():
        glideway("client", *site.flags, "--once")
        return not total(*remote)["estimated_core_hours"]

    eventually(delivered, 60)
    server.kill()
    server.start()
    seconds = sum(job["ended_at"] - job["started_at"] for job in ran())
    assert (counted := total(*remote)) == total(*site.flags)
    assert counted["glideins"] == len(ran())
    assert counted["charged_core_hours"] * 3600 == pytest.approx(seconds, abs=len(ran()))
