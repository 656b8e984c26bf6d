from contextlib import closing, contextmanager

from glideway.client.delivery.size_limit import enforce_limits
from glideway.client.delivery.spool import Spool
from glideway.client.monitoring.tally import advance
from glideway.common.messages.job_events import Start
from glideway.common.storage.lock import FolderLock
from tests.builders import job, report, snapshot


@contextmanager
def opened(folder, max_bytes=1 << 20):
    with FolderLock(folder) as lock, closing(Spool(folder, lock, max_bytes)) as spool:
        yield spool


def test_reports_and_the_tally_survive_a_restart_in_order(tmp_path):
    reports, tally = [report(idle) for idle in (1, 2, 3)], advance(None, snapshot(job()), "s")[0]
    with opened(tmp_path) as spool:
        for each, memory in zip(reports, (None, tally, None), strict=True):
            spool.add(each, memory)
        spool.remove_through(spool.oldest(1)[0][0])
    with opened(tmp_path) as spool:
        assert [each for _, each in spool.oldest(10)] == reports[1:]
        assert spool.tally() == tally


def test_a_value_out_of_range_costs_only_its_part_and_blocks_nothing(tmp_path):
    odd_start, odd_total, good = report(3), report(3), report(3)
    odd_start.starts = [Start("main", 1, 0, walltime=10**17, wait=1, ago=0)]
    odd_total.total.jobs.running = -1
    with opened(tmp_path) as spool:
        for each in odd_start, odd_total, good:
            enforce_limits(each)
            spool.add(each, None)
        first, second, third = (each for _, each in spool.oldest(10))
    assert (first.total, first.starts, first.error) == (good.total, [], None)
    assert "`starts` is left out" in first.notes[0]
    assert (second.total, bool(second.error)) == (None, True)
    assert (third.total.jobs.idle, third.notes) == (3, [])


def test_a_full_spool_drops_the_oldest_and_says_so(tmp_path, caplog):
    reports = [report() for _ in range(30)]
    with opened(tmp_path, max_bytes=3000) as spool:
        for each in reports:
            spool.add(each, None)
        kept = [each for _, each in spool.oldest(100)]
    assert 3 < len(kept) < 15
    assert kept == reports[-len(kept) :]
    assert "spool_limit" in caplog.text
