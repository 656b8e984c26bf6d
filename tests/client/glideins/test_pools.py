"""Two pools that call a site by the same name, with two clients under one account."""

import os
import shutil
import time
from dataclasses import replace

import pytest

from glideway.client.glidein_settings import GlideinSettings, Kind
from glideway.client.glideins import ledger, pool, stop
from glideway.client.monitoring.metrics import summarize
from glideway.client.schedulers.pbs.jobs import is_running_glidein
from glideway.client.settings import ClientSettings
from glideway.common.allocation.tags import new_tag, pool_of, prefix_of, tag_prefix
from glideway.common.errors import ConfigError
from glideway.common.messages.glideins import Allocation
from tests.builders import NOW, job
from tests.client.glideins.world import SMALL, World


def pool_world(folder, name, **glideins):
    world = World(folder / name, collector=f"cm.{name}.org", **glideins)
    world.restart(server=f"wss://{name}.org/jsonrpc")
    world.needs = {SMALL: 100}
    return world


@pytest.fixture
def ice(tmp_path):
    return pool_world(tmp_path, "ice", log_dir=tmp_path / "logs")


@pytest.fixture
def fire(tmp_path):
    return pool_world(tmp_path, "fire", log_dir=tmp_path / "logs")


def beside(world, other):
    """Puts the other client's jobs into this one's queue, and returns them."""
    world.cluster.jobs += other.cluster.jobs
    return list(other.cluster.jobs)


def lose_ledger(world):
    (world.cluster.settings.state_dir / ledger.FILE_NAME).unlink()
    world.restart()


def change(world, **glideins):
    world.restart(glideins=replace(world.cluster.settings.glideins, **glideins))


def old_glideins(count, submitted_at=NOW):
    tag = new_tag("cedar", "main")
    return [job(own=True, label=tag, submitted_at=submitted_at) for _ in range(count)]


def mark(server="wss://g.org/jsonrpc", **glideins):
    glideins = GlideinSettings({"main": Kind()}, **{"collector": "cm.org"} | glideins)
    return pool.mark_of(ClientSettings(server=server, glideins=glideins))


@pytest.mark.parametrize("lost", [False, True])
def test_a_client_counts_and_cancels_only_its_own_pools_glideins(ice, fire, lost):
    fire.cycle()
    theirs = beside(ice, fire)
    ice.cycle()
    assert (len(theirs), ice.cluster.submitted) == (5, 5)
    if lost:
        lose_ledger(ice)
    ice.cycle()
    assert (ice.cluster.submitted, ice.problems()) == (5, {})
    assert [entry.kind for entry in ice.factory.ledger.entries.values()] == ["main"]
    assert set(map(pool_of, ice.factory.ledger.bills)) == {pool.mark_of(ice.cluster.settings)}
    ours = stop.own_tags_test(ice.cluster.settings)
    assert summarize(ice.cluster.read(None), "cedar", ours=ours)[0].glideins.idle == 5
    ice.needs = {}
    ice.cycles(30)
    assert ice.cluster.jobs == theirs


@pytest.mark.parametrize("order", [stop.remove_all, stop.retire_all])
def test_stop_and_retire_spare_the_other_pool(ice, fire, order):
    fire.cycle()
    ice.cycle()
    theirs = beside(ice, fire)
    lose_ledger(ice)
    ice.cluster.settings = replace(ice.cluster.settings, glideins=None)  # as with flags only
    done = order(ice.cluster)
    assert (done[0], done.doubtful, ice.cluster.jobs) == (5, [], theirs)


def test_other_pilots_makes_the_caps_common(ice, fire):
    fire.cycle()
    theirs = beside(ice, fire)
    change(ice, other_pilots=["glideway.*"])
    ice.cycles(2)
    assert ice.cluster.jobs == theirs


def test_the_other_pools_logs_and_ended_jobs_are_left_alone(ice, fire, tmp_path):
    fire.cycle()
    ice.cycle()
    own, other = ice.cluster.jobs[0].label, beside(ice, fire)[0].label
    (tmp_path / "logs" / "ended").mkdir()
    logs = [tmp_path / "logs" / name for name in (f"{other}.1.log", f"ended/{other}.2.log")]
    for log in logs:
        log.touch()
        os.utime(log, (0, time.time() - 9 * 86400))
    shown, uploaded = set(), []
    ice.cluster.tidy_up = lambda snapshot, _: shown.update(each.label for each in snapshot.jobs)
    ice.cycle()
    ice.factory.logs.upload(uploaded.append)
    assert (all(log.exists() for log in logs), uploaded, shown) == (True, [], {own})


def test_a_renamed_pool_keeps_the_glideins_in_its_ledger(ice):
    ice.cycle()
    change(ice, pool="icecube")
    ice.cycle()
    assert (ice.cluster.submitted, ice.problems()) == (5, {})
    assert stop.remove_all(ice.cluster) == (5, [], False)


@pytest.mark.parametrize(
    ("renamed", "lost"),
    [({"pool": "icecube"}, "ledger.json"), ({"collector": "other.org"}, "*.json")],
)
def test_a_renamed_pool_that_lost_its_ledger_floods_nothing(ice, renamed, lost):
    ice.cycle()
    for file in ice.cluster.settings.state_dir.glob(lost):
        file.unlink()
    change(ice, **renamed)
    ice.cycles(3)
    assert (ice.cluster.submitted, list(ice.problems())) == (5, ["unknown_pool"])


@pytest.mark.parametrize("adopted", [False, True])
def test_tags_without_a_pool_are_counted_and_never_cancelled(ice, adopted):
    old = old_glideins(3)
    ice.cluster.jobs += old
    if adopted:  # as the first release did with every pool's glideins
        entry = ledger.Entry("main", SMALL, NOW, 3, seen=True, adopted=True)
        ledger.save(ledger.Ledger(entries={old[0].label: entry}), ice.cluster.settings.state_dir)
        ice.restart()
        assert stop.remove_all(ice.cluster) == (0, old, False)
    ice.cycles(2)
    assert ice.cluster.submitted == 2
    assert old[0].label not in ice.factory.ledger.bills
    assert old[0].id in ice.problems()["unknown_pool"]
    ice.needs = {}
    ice.cycles(30)
    assert stop.retire_all(ice.cluster).doubtful == ice.cluster.jobs == old
    assert stop.remove_all(ice.cluster) == (0, old, False)
    assert stop.remove_all(ice.cluster, doubtful_too=True) == (3, [], False)
    assert not ice.cluster.jobs


@pytest.mark.parametrize(("pause", "counted"), [(None, False), ("another client serves", True)])
def test_what_is_submitted_while_we_serve_is_another_clients(ice, pause, counted):
    ice.cycle(lambda supply: Allocation(ledger=supply.ledger, serial=0, valid_for=60, pause=pause))
    ice.cluster.jobs += old_glideins(5, submitted_at=ice.cluster.now + 1)
    ice.restart()
    ice.cycle()
    assert ice.cluster.submitted == (0 if counted else 5)


def test_a_pools_mark_ignores_how_its_addresses_are_written():
    collectors = "CM.org", "cm.org.:9618", "cm.org, standby.org", "<cm.org:9618?sock=collector>"
    servers = "wss://G.org.:443/jsonrpc/", "ws://g.org/jsonrpc", ("wss://g.org/jsonrpc", "ws://b/")
    assert {mark(collector=each) for each in collectors} | set(map(mark, servers)) == {mark()}
    assert mark(pool="Ice") == mark("ws://b/", collector="b", pool="ice")


def test_different_pools_have_different_marks(tmp_path):
    script = {"collector": None, "start_script": tmp_path / "a"}
    marks = [
        *(mark(collector=each) for each in ("cm.org", "cm.org:9619", "cm.org?sock=b", "b.org")),
        mark("wss://g.org:11001/jsonrpc"),
        mark(pool="ice"),
        mark(**script),
        mark("ws://b/", **script),
        *(mark(demand_file=tmp_path / each, **script) for each in "ab"),
    ]
    assert len(set(marks)) == len(marks)


def test_a_tag_fits_every_scheduler_and_names_its_kind():
    tag = new_tag("s" * 100, "k" * 100, mark())
    assert len(tag) <= 63  # a label of Kubernetes
    assert is_running_glidein(job("running", label=tag))
    assert (pool_of(tag), prefix_of(tag)) == (mark(), tag_prefix("s" * 100, "k" * 100))


def test_a_default_or_copied_state_folder_serves_one_pool(ice, fire, tmp_path, monkeypatch):
    ice.cycle()
    folder = ice.cluster.settings.state_dir
    copy = shutil.copytree(folder, tmp_path / "copy")
    pool.check_state_dir(replace(ice.cluster.settings, state_dir=copy))
    pool.check_state_dir(replace(fire.cluster.settings, state_dir=folder))  # it may be renamed
    monkeypatch.setattr(pool, "default_state_dir", lambda _: folder)
    for state_dir in folder, copy:
        with pytest.raises(ConfigError, match="another pool's client"):
            pool.check_state_dir(replace(fire.cluster.settings, state_dir=state_dir))
