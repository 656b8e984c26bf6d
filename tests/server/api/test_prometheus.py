import asyncio
import json
import threading
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from glideway.common.messages.report import Section
from glideway.server.api import prometheus
from glideway.server.api.prometheus import site_families
from glideway.server.storage.store import SiteRecord
from tests.builders import request
from tests.full_report import CAPACITY, full_report
from tests.server.history.support import expire_all
from tests.support import ROOT, free_port

NOW = 1_800_000_000


def parse(body):
    families = text_string_to_metric_families(body.decode())
    return [sample for family in families for sample in family.samples]


def samples_of(report, expected=(), now=NOW):
    records = {"cedar": SiteRecord("cedar", report, failures=report.failures)}
    return parse(prometheus.render(site_families(records, expected, now)))


def by_name(samples, prefix):
    return {
        f"{each.name.removeprefix(prefix)} {each.labels.get('state', '')}".strip(): each.value
        for each in samples
        if each.name.startswith(prefix)
    }


@pytest.fixture
def scrape(http_client, http_port):
    def scrape(caller, **options):
        url = f"http://127.0.0.1:{http_port}/metrics"
        return http_client.fetch(url, headers=caller.headers, raise_error=False, **options)

    return scrape


def test_every_number_is_there_in_base_units():
    queue = {
        " held": 2,
        "_submitted_total": 90,
        "_min_idle_seconds": 4,
        "_avg_idle_seconds": 9.5,
        "_max_idle_seconds": 12,
        "_requested_cpus running": 6,
        "_requested_cpus idle": 50,
        "_requested_memory_bytes running": 24_000 * 2**20,
        "_requested_memory_bytes idle": 100_000 * 2**20,
        "_requested_gpus running": 3,
        "_requested_gpus idle": 0,
    }
    expected = {
        **{scope + name: value for scope in ("jobs", "glideins") for name, value in queue.items()},
        "jobs running": 3,
        "jobs idle": 25,
        "glideins running": 1,
        "glideins idle": 7,
        "cpus": 16,
        "free_cpus": 10,
        "gpus": 4,
        "free_gpus": 1,
        "glideins_useful_ratio": 0.75,
        "memory_bytes": 64_000 * 2**20,
        "free_memory_bytes": 40_000 * 2**20,
    }
    samples = samples_of(full_report(time=NOW))
    assert by_name(samples, "glideway_partition_") == expected
    assert by_name(samples, "glideway_site_").items() > expected.items()


@pytest.mark.parametrize(
    ("state", "age", "error"),
    [("stale", 400, None), ("offline", 4000, None), ("unreadable", 0, "squeue failed")],
)
def test_a_site_that_is_not_online_has_a_state_and_an_age_but_no_numbers(state, age, error):
    report = full_report(time=NOW - age, error=error)
    states = {
        f"state {each}": each == state for each in ("online", "unreadable", "stale", "offline")
    }
    samples = samples_of(report)
    assert by_name(samples, "glideway_site_") == {
        **states,
        "report_age_seconds": age,
        "glideins_last_failure_timestamp_seconds": NOW - age,
    }
    assert not by_name(samples, "glideway_partition_")


def test_what_is_unknown_is_left_out():
    report = full_report([], time=NOW, total=Section(capacity=CAPACITY))
    samples = samples_of(report, expected=["cedar", "new"])
    assert by_name(samples, "glideway_site_free_cpus") == {"": 10}
    assert not by_name(samples, "glideway_site_jobs")
    new = [each for each in samples if each.labels["site"] == "new" and each.value]
    assert by_name(new, "glideway_site_") == {"state offline": 1}


@given(st.sets(st.text('ab \n"\\,=é{}#n', min_size=1, max_size=6), min_size=1, max_size=3))
def test_any_partition_name_comes_back(names):
    samples = samples_of(full_report(names, time=NOW))
    found = [each.labels["partition"] for each in samples if each.name == "glideway_partition_cpus"]
    assert sorted(found) == sorted(names)


@pytest.mark.gen_test(timeout=30)
async def test_only_a_readers_or_admins_token_may_scrape(peer, scrape):
    callers = [peer(), peer("cedar"), peer("prometheus", "reader"), peer("root", "admin")]
    assert [(await scrape(caller)).code for caller in callers] == [401, 403, 200, 200]


@pytest.mark.gen_test(timeout=30)
@pytest.mark.parametrize("zipped", [True, False])
async def test_the_server_shows_its_own_health(peer, scrape, service, zipped):
    cedar = peer("cedar")
    await cedar.ask(request("report", {"site": "cedar", "report": full_report()}))
    connection = await cedar.connect()
    await service.store.run(expire_all)
    response = await scrape(peer("prometheus", "reader"), decompress_response=zipped)
    connection.close()
    assert ("X-Consumed-Content-Encoding" in response.headers) == zipped
    found = by_name(parse(response.body), "glideway_")
    assert (found["reports_stored_total"], found["connections"]) == (1, 1)
    manual = (ROOT / "docs/integrations/prometheus.md").read_text()
    own = [name for name in found if not name.startswith(("site_", "partition_"))]
    assert [name for name in own if f"glideway_{name}" not in manual] == []


@pytest.mark.gen_test(timeout=30)
async def test_calls_are_answered_while_a_scrape_is_rendered(peer, scrape, monkeypatch):
    began, answered, reader = threading.Event(), threading.Event(), peer("prometheus", "reader")

    def slow_families(*_):
        began.set()
        assert answered.wait(20)
        yield prometheus.family("late", "It came.", [({}, 1)])

    monkeypatch.setattr(prometheus, "site_families", slow_families)
    scraping = scrape(reader)
    assert await asyncio.to_thread(began.wait, 20)
    assert "result" in await reader.ask(request("status"))
    answered.set()
    assert b"glideway_late 1" in (await scraping).body


class TestWithPulsarSites:
    @pytest.fixture
    def server_settings(self, server_settings, tmp_path):
        url = f"amqp://u:p@127.0.0.1:{free_port()}//"
        runners = {"pulsar_main": {"amqp_url": url}, "pulsar": {"amqp_url": "mistyped"}}
        (tmp_path / "job_conf.yml").write_text(json.dumps({"runners": runners}))
        return replace(server_settings, galaxy_job_conf=tmp_path / "job_conf.yml")

    @pytest.mark.gen_test(timeout=30)
    async def test_one_that_never_reported_is_offline(self, peer, scrape):
        samples = parse((await scrape(peer("prometheus", "reader"))).body)
        states = [s.labels for s in samples if s.name == "glideway_site_state" and s.value]
        assert states == [{"site": "pulsar", "state": "offline"}]

    @pytest.mark.gen_test(timeout=30)
    async def test_a_broken_runner_named_like_a_site_repeats_no_series(self, peer, scrape):
        samples = parse((await scrape(peer("prometheus", "reader"))).body)
        sinks = [s.labels["sink"] for s in samples if s.name == "glideway_sink_failing"]
        assert sinks == ["amqp:pulsar", "runner:pulsar"]
