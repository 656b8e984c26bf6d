import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from glideway.client.monitoring.metrics import MAX_PARTITIONS, summarize
from glideway.client.monitoring.tally import advance
from glideway.client.snapshot import State
from glideway.common.allocation.tags import tag_prefix
from glideway.common.messages.calls import MAX_MESSAGE_BYTES
from glideway.common.messages.report import Amount, Report, Resources, SizeClass
from tests.builders import NOW, job, node, snapshot


def test_counts_idle_times_and_requests():
    total, _ = summarize(
        snapshot(
            job("running", cpus=4, memory_mb=100, gpus=1),
            job("idle", count=25, cpus=2, submitted_at=NOW - 36000, eligible_at=NOW - 300),
            job("idle", eligible_at=NOW - 40, gpus=1),
            job("held", count=2, eligible_at=NOW - 9999),
            job("ended"),
            job("unknown"),
        )
    )
    jobs = total.jobs
    assert (jobs.running, jobs.idle, jobs.held) == (1, 26, 2)
    assert (jobs.min_idle_time, jobs.avg_idle_time, jobs.max_idle_time) == (40, 290, 300)
    assert (jobs.requested.running, jobs.requested.idle) == (
        Resources(4, 100, 1),
        Resources(51, 0, 1),
    )
    assert total.waiting == [
        SizeClass(1, True, 1, 40, 40, 40),
        SizeClass(2, False, 25, 300, 300, 300),
    ]


def test_requested_time_splits_waiting_jobs_as_far_as_the_bound_allows():
    few = [job(walltime=600), job(walltime=900, count=2), job(walltime=7200), job()]
    waiting = summarize(snapshot(*few))[0].waiting
    assert [(size.count, size.walltime) for size in waiting] == [(1, 0), (3, 800), (1, 7200)]
    many = [job(cpus=2**size, walltime=60 << time) for size in range(8) for time in range(12)]
    waiting = summarize(snapshot(*many))[0].waiting
    assert 8 < len(waiting) <= 24
    assert sum(size.count for size in waiting) == len(many)


def test_busy_cpus_are_summed_by_the_time_that_their_jobs_have_left():
    def running(walltime, started_at=NOW - 100):
        return job("running", cpus=2, count=2, walltime=walltime, started_at=started_at)

    jobs = running(50), running(130), running(300), running(0), running(600, started_at=0)
    assert summarize(snapshot(*jobs))[0].ending == [8, 0, 4]


def test_an_empty_partition_reads_zero():
    jobs = summarize(snapshot(partitions={"main": True}))[1]["main"].jobs
    assert (jobs.idle, jobs.min_idle_time, jobs.avg_idle_time, jobs.max_idle_time) == (0, 0, 0, 0)


def test_shared_jobs_and_nodes_show_in_each_partition_and_count_once():
    shared = node(total=(32, 1000, 0), unused=(24, 500, 0), partitions="ab")
    total, partitions = summarize(snapshot(job(partitions="aba"), nodes=[shared]))
    for section in (total, partitions["a"], partitions["b"]):
        assert (section.jobs.idle, section.capacity.cpus) == (1, Amount(32, 24))


@pytest.mark.parametrize(
    "machine",
    [
        node((16, 1000, 4), (8, 500, 3), usable=False),
        node((16, 1000, 4), (0, 500, 3)),
        node((16, 1000, 4), (8, 0, 3)),
        node((16, 1000, 4), (8, 500, 3), partitions=["closed"]),
    ],
    ids=["draining", "no CPU left", "no memory left", "closed partition"],
)
def test_nothing_is_free_on_a_node_that_would_start_no_job(machine):
    capacity = summarize(snapshot(nodes=[machine], partitions={"closed": False}))[0].capacity
    assert msgspec.structs.astuple(capacity) == (Amount(16, 0), Amount(1000, 0), Amount(4, 0))


def test_what_cannot_be_seen_is_unknown():
    total, _ = summarize(snapshot(job(), all_users=False, nodes=None))
    assert (total.jobs, total.waiting, total.capacity) == (None, None, None)
    assert total.glideins.idle == 0


def test_only_our_own_tagged_jobs_are_glideins():
    tag = tag_prefix("cedar") + "x"
    jobs = [job(own=True, label=tag), job(label=tag), job(own=True, label=tag_prefix("other"))]
    assert summarize(snapshot(*jobs), "cedar")[0].glideins.idle == 1


def test_the_largest_report_is_valid_and_fits_a_message():
    names = [f"{'é' * 120}{number}" for number in range(MAX_PARTITIONS + 50)] + ["x" * 500]
    jobs = [
        job(partitions=names, cpus=2**power, gpus=gpus, memory_mb=2**62, eligible_at=1, count=99999)
        for power in range(20)
        for gpus in (0, 1)
    ]
    jobs += [
        job("running", partitions=names, cpus=99999, walltime=50 << power, started_at=NOW)
        for power in range(20)
    ]
    for each in jobs:
        each.walltime = each.walltime or 30 * 86400
    _, total, partitions = advance(None, snapshot(*jobs), "cedar")
    encoded = msgspec.json.encode(Report(id="1", time=NOW, total=total, partitions=partitions))
    assert len(encoded) < MAX_MESSAGE_BYTES - 16384  # the call around it
    assert len(msgspec.json.decode(encoded, type=Report).partitions) == MAX_PARTITIONS


_JOBS = st.builds(
    job,
    state=st.sampled_from(State),
    partitions=st.sets(st.sampled_from("abc"), min_size=1),
    count=st.integers(1, 5),
    cpus=st.integers(0, 300),
    eligible_at=st.integers(NOW - 1000, NOW + 1000),
)


@given(st.lists(_JOBS, max_size=12))
def test_an_array_counts_as_its_tasks(jobs):
    tasks = [msgspec.structs.replace(each, count=1) for each in jobs for _ in range(each.count)]
    total, partitions = summarize(snapshot(*jobs))
    assert (total, partitions) == summarize(snapshot(*tasks))
    assert 0 <= total.jobs.min_idle_time <= total.jobs.avg_idle_time <= total.jobs.max_idle_time
    assert sum(size.count for size in total.waiting) == total.jobs.idle


def submitted(*snapshots):
    """(submitted, submitted_total) of each reading, with the tally saved and loaded in between."""
    tally, counts = None, []
    for each in snapshots:
        tally, total, _ = advance(tally, each, "cedar")
        tally = msgspec.json.decode(msgspec.json.encode(tally), type=type(tally))
        counts.append((total.jobs.submitted, total.jobs.submitted_total))
    return counts


def test_submitted_starts_at_zero_and_includes_jobs_that_are_already_gone():
    old, brief = job(), job("ended")
    readings = snapshot(old), snapshot(old, brief, job(count=3)), snapshot(brief)
    assert submitted(*readings) == [(0, 0), (4, 4), (0, 4)]


def test_requeues_starting_tasks_and_flickering_jobs_are_not_new():
    first = snapshot(job("running", id="1"), job(id="7_[1-3]", array_id="7", count=3), job(id="9"))
    second = snapshot(
        job("idle", id="1", submitted_at=NOW + 30),
        job("running", id="7_1", array_id="7"),
        job(id="7_[2-3]", array_id="7", count=2),
        job(submitted_at=NOW - 86400),
        time=NOW + 60,
    )
    assert submitted(first, second, snapshot(job("ended", id="9"), time=NOW + 120)) == [(0, 0)] * 3


def test_a_partition_known_only_by_its_jobs_reads_zero_then_ends_but_keeps_its_total():
    tally, _, _ = advance(None, snapshot(), "s")
    tally, _, _ = advance(tally, snapshot(job(partitions=["rare"])), "s")
    tally, _, emptied = advance(tally, snapshot(time=NOW + 60), "s")
    later = NOW + 2 * 86400
    tally, _, forgotten = advance(tally, snapshot(time=later), "s")
    _, _, back = advance(
        tally, snapshot(job(partitions=["rare"], submitted_at=later), time=later), "s"
    )
    assert (emptied["rare"].jobs.idle, forgotten, back["rare"].jobs.submitted_total) == (0, {}, 2)


@pytest.mark.parametrize("name", ["", "1." * 100])
def test_a_partition_that_is_reported_under_another_name_keeps_its_jobs(name):
    reading = snapshot(job(partitions=[name], count=3))
    tally, _, first = advance(None, reading, "s")
    _, _, second = advance(tally, reading, "s")
    assert [part.jobs.idle for part in (*first.values(), *second.values())] == [3, 3]


@given(st.lists(st.tuples(st.integers(1, 500), st.integers(0, 200), st.integers(1, 4))))
def test_every_submission_is_counted_once(lives):
    def reading(now):
        listed = [
            job(id=str(number), submitted_at=NOW + born, count=count)
            for number, (born, length, count) in enumerate(lives)
            if born <= now <= born + length + 120
        ]
        return snapshot(*listed, time=NOW + now)

    counts = submitted(*map(reading, range(0, 601, 60)))
    assert sum(new for new, _ in counts) == counts[-1][1] == sum(count for *_, count in lives)
