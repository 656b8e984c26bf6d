import os

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from glideway.client.jobwatch import collector, drop
from glideway.client.jobwatch.collector import Collector
from glideway.common.messages.jobwatch import Request, Sample, Trace
from tests.builders import job, report, snapshot

ME = os.geteuid()
LATER = 4e9  # a report's time, by which every file is old


def trace(at=10, id="7", cluster="c", node="n"):
    return Trace(cluster, id, node, Request(2), [Sample(at, 10, 1, 100)])


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "drop").mkdir()
    (tmp_path / "drop").chmod(drop.MODE)
    return tmp_path / "drop"


def put(folder, *traces):
    for each in traces:
        drop.Outbox(folder).put(each)


def collect(taker, *jobs, time=LATER, **fields):
    filled = report(time=time)
    taker.fill(filled, snapshot(*jobs, **fields))
    taker.clear()
    return filled


def test_samples_are_joined_in_order_and_stay_until_the_report_is_safe(folder):
    put(
        folder,
        trace(10),
        trace(10, node="m"),
        trace(20),
        Trace("c", "7", "n", Request(2), [], True),
    )
    queue = snapshot(job(id="7", uid=ME, cpus=4, memory_mb=1000))
    taker, filled = Collector(folder), report()
    taker.fill(filled, queue)
    found = [(t.node, [s.time for s in t.samples], t.ended) for t in filled.watched]
    assert found == [("n", [10, 20], True), ("m", [10], False)]
    assert filled.watched[0].requested == Request(2, 500)
    assert len(list(folder.iterdir())) == 4
    taker.clear()
    assert not list(folder.iterdir())


@pytest.mark.parametrize("jobs", [[job(id="7", uid=ME + 1)], []])
def test_another_users_job_or_an_invented_one_is_refused(folder, jobs):
    put(folder, trace())
    filled = collect(Collector(folder), *jobs)
    assert (filled.watched, list(folder.iterdir())) == ([], [])
    assert "1 files" in filled.notes[0]


def test_a_job_keeps_its_cluster_and_outlasts_its_row_in_the_queue(folder):
    taker = Collector(folder)
    put(folder, trace())
    collect(taker, job(id="7", uid=ME))
    put(folder, trace(20), trace(30, cluster="other"))
    assert [each.samples for each in collect(taker).watched] == [trace(20).samples]


def test_the_queue_tells_the_end_of_a_job_whose_sampler_was_killed(folder):
    taker = Collector(folder)
    put(folder, trace())
    states = ["running", "running", "ended", "ended"]
    reports = [collect(taker, job(state, id="7", uid=ME)) for state in states]
    assert [[each.ended for each in r.watched] for r in reports] == [[False], [], [True], []]


def test_a_hidden_job_is_taken_on_trust(folder):
    put(folder, trace())
    assert collect(Collector(folder), all_users=False).watched


def test_files_wait_for_a_queue_that_could_list_their_job(folder):
    taker = Collector(folder)
    put(folder, trace())
    taker.fill(report(), None)
    taker.clear()
    assert not collect(taker, time=0).notes
    assert collect(taker, job(id="7", uid=ME)).watched


def test_what_is_no_sample_is_removed_and_harms_nothing(folder, tmp_path):
    good = msgspec.json.encode(trace(99))
    (outside := tmp_path / "outside").write_bytes(good)
    (folder / "0link").symlink_to(outside)
    (folder / "0hard").hardlink_to(outside)
    os.mkfifo(folder / "0pipe")
    (folder / "0folder").mkdir()
    (folder / "0huge").write_bytes(good + b" " * drop.MAX_FILE_BYTES)
    (folder / "0cut").write_bytes(good[:-5])
    (folder / "0bytes").write_bytes(good.replace(b'"n"', b'"\xff"'))
    (folder / "0deep").write_bytes(b'{"x":' + b"[" * 4000)
    (folder / "0path").write_bytes(good.replace(b'"7"', b'"7\\n"'))
    put(folder, trace())
    filled = collect(Collector(folder), job(id="7", uid=ME))
    assert [each.samples for each in filled.watched] == [trace().samples]
    assert filled.notes == ["8 files in `jobwatch_dir` were not samples from a job's owner"]
    assert (list(folder.iterdir()), outside.read_bytes()) == ([], good)


def test_a_garbled_file_is_refused_or_fits_in_a_report(folder):
    good = msgspec.json.encode(trace())

    @given(st.integers(0, len(good)), st.integers(0, 3), st.binary(max_size=4))
    def check(at, cut, noise):
        (folder / "1").write_bytes(good[:at] + noise + good[at + cut :])
        filled = collect(Collector(folder), all_users=False)
        assert len(filled.watched) + len(filled.notes) == 1
        assert msgspec.json.decode(msgspec.json.encode(filled.watched), type=list[Trace]) == (
            filled.watched
        )

    check()


def test_what_does_not_fit_goes_in_the_next_report(folder, monkeypatch):
    monkeypatch.setattr(collector, "MAX_TRACES", 2)
    put(folder, *(trace(node=node) for node in "abc"))
    reports = [collect(Collector(folder), job(id="7", uid=ME)) for _ in range(2)]
    assert [[each.node for each in r.watched] for r in reports] == [["a", "b"], ["c"]]


def test_a_folder_that_does_not_keep_users_apart_is_left_alone(folder):
    put(folder, trace())
    folder.chmod(0o777)
    filled = collect(Collector(folder), job(id="7", uid=ME))
    assert not filled.watched
    assert "install -d -m 1733" in filled.notes[0]
    assert "No such file" in collect(Collector(folder / "absent")).notes[0]


def test_a_sampler_outlives_a_missing_folder(tmp_path, caplog):
    put(tmp_path / "absent", trace())
    assert "No such file" in caplog.text


def test_a_sampler_leaves_a_bounded_number_of_files(folder, monkeypatch):
    monkeypatch.setattr(drop, "MAX_WAITING", 3)
    outbox = drop.Outbox(folder)
    for at in range(5):
        outbox.put(trace(at))
    assert [drop.read(file)[0].samples[0].time for file in drop.oldest(folder, 9)] == [2, 3, 4]
