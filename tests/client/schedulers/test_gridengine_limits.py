"""Grid Engine's limits where the testbed's one host cannot show them, and faults in reading."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glideway.client.glidein_settings import Kind
from glideway.client.glideins.limits.fitting import fit
from glideway.client.monitoring.metrics import summarize
from glideway.client.schedulers.gridengine import limits, submit
from glideway.client.schedulers.gridengine.config import (
    Config,
    User,
    parse_quota_sets,
    parse_records,
)
from glideway.client.schedulers.gridengine.nodes import Surroundings, to_nodes
from glideway.client.schedulers.gridengine.parse import (
    QstatListing,
    QueueInstance,
    is_wanted,
    parse_amount,
)
from glideway.client.snapshot import Limit, Snapshot, State
from glideway.common.errors import RejectedError
from glideway.common.runner import CommandError
from tests.client.schedulers.launches import launch
from tests.client.schedulers.standins import Cluster, Machine, stand_in
from tests.client.schedulers.test_gridengine import USUAL, failing


@pytest.fixture
def system():
    return stand_in("gridengine", Cluster(machines=[Machine("n1"), Machine("n2", cpus=8)]))


def instance(host, queue="main", slots=8, **times):
    return QueueInstance(queue, host, "", slots, 0, 0, {k: ("qf", v) for k, v in times.items()})


def with_quota(*rules):
    text = (
        "{\n   name  caps\n   enabled  TRUE\n" + "".join(f"   limit  {r}\n" for r in rules) + "}\n"
    )
    return Config(
        User("pilot", ("grid", "extra")),
        quota_sets=parse_quota_sets(text),
        access_lists={"ours": {"entries": "a,@grid"}, "maybe": {"entries": "@extra"}},
        host_groups={"@one": {"hostlist": "n1"}, "@nested": {"hostlist": "@other"}},
    )


@pytest.mark.parametrize(
    ("rules", "cpus"),
    [
        (["users {*} to slots=2"], 2),
        (["name a users b, \\\n  @ours hosts {@one} to h_rt=9,slots=2"], 2),
        (["users !pilot to slots=1", "queues m* to slots=3"], 3),
        (["users pilot to h_rt=9", "users * to slots=1"], 8),
        (["users @maybe to slots=4", "users * to slots=1"], 8),
        (["projects a to slots=4", "users * to slots=1"], 8),
        (["projects a queues side to slots=4", "to slots=1"], 1),
        (["hosts !@nested to slots=1"], 8),
        (["hosts {*} to slots=$m_core"], 8),
    ],
)
def test_a_quota_binds_only_if_its_rule_surely_comes_first(rules, cpus):
    assert limits.terms_of(instance("n1"), with_quota(*rules), USUAL).cpus.amount == cpus


@pytest.mark.parametrize(("rule", "free"), [("users {*}", 10), ("hosts {*}", 24), ("users a", 24)])
def test_a_quota_caps_what_is_free_over_all_hosts(rule, free):
    listing = QstatListing([], [instance(host) for host in ("n1", "n2", "n3")])
    nodes = to_nodes(listing, USUAL, Surroundings(config=with_quota(f"{rule} to slots=10")))
    assert summarize(Snapshot(time=0, jobs=[], nodes=nodes))[0].capacity.cpus.free == free


@pytest.mark.parametrize(
    ("record", "setting"),
    [
        ({"user_lists": "ours", "xuser_lists": "NONE"}, ""),
        ({"user_lists": "ours", "xuser_lists": "ours"}, "xuser_lists"),
        ({"user_lists": "maybe", "xuser_lists": "maybe"}, ""),
        ({"user_lists": "unread", "projects": "unread"}, ""),
    ],
)
def test_access_is_refused_only_if_that_is_sure(record, setting):
    assert with_quota().refusal(record) == setting


@pytest.mark.parametrize(
    ("times", "limit"),
    [
        ([{"h_rt": 100}, {"h_rt": 900}], Limit(900, "the queue's h_rt")),
        ([{"h_rt": 100}, {}], None),
        ([{"h_rt": 100, "s_rt": 95}], Limit(100, "the queue's h_rt")),
        ([{"h_rt": 100, "s_rt": 50}], Limit(50, "the queue's s_rt")),
    ],
)
def test_the_loosest_host_sets_a_queues_walltime(times, limit):
    instances = [instance(f"n{number}", **each) for number, each in enumerate(times)]
    terms = [limits.terms_of(each, with_quota(), USUAL) for each in instances]
    assert limits.by_queue(terms)["main"].max_walltime == limit


def test_a_host_where_the_queue_is_disabled_offers_nothing_to_it():
    instances = [instance("n1")._replace(state="d"), instance("n1", "side"), instance("n2")]
    snapshot = Snapshot(time=0, jobs=[], nodes=to_nodes(QstatListing([], instances), USUAL))
    assert [queue.capacity.cpus.free for queue in summarize(snapshot)[1].values()] == [8, 8]


def test_a_kinds_own_options_choose_its_limits(adapter):
    snapshot = adapter.read(None)

    def most_cpus(queue, **kind):
        return adapter.limits_for(Kind(**kind), queue, snapshot).max_cpus.amount

    assert (most_cpus(""), most_cpus("main@n2")) == (16, 8)
    assert most_cpus("main@n2", directives=["#$ -q main@n1"]) == 16
    assert adapter.limits_for(Kind(size_directives=[]), "main", snapshot).max_cpus is None


@pytest.mark.parametrize(
    ("queue", "options"), [("", ""), ("", "-soft -q main@n2"), ("main|side", "")]
)
def test_a_kind_that_may_go_anywhere_is_fitted_to_all_hosts(adapter, queue, options):
    snapshot = adapter.read(None)

    def is_offered(**size):
        kind = Kind(directives=[f"#$ {options}"], **size)
        return fit(
            "k", kind, queue, adapter.limits_for(kind, queue, snapshot), snapshot, 60
        ).offered

    assert is_offered(cpus=16, memory=1000)
    assert not is_offered(cpus=1, memory=10**7)


def test_a_host_that_qconf_cannot_resolve_costs_only_its_own_settings(system, adapter):
    answer = system.answer

    def with_a_stale_host(command, env, stdin):
        if "-se" not in command:
            return answer(command, env, stdin)
        printed = answer(command[:-2], env, stdin)
        raise CommandError("qconf", "failed", 1, 'can\'t resolve hostname "n2"', printed)

    system.answer = with_a_stale_host
    snapshot = adapter.read(None)
    assert (snapshot.notes, snapshot.lists_all_partitions) == ([], True)


@pytest.mark.parametrize(("pattern", "matches"), [("!a", True), ("m*&!main", False), ("(x)", True)])
def test_queue_expressions(pattern, matches):
    assert is_wanted([pattern], "main") is matches


@pytest.mark.parametrize("program", ["qconf", "qrstat"])
def test_what_changes_rarely_is_read_rarely_and_may_be_refused(system, adapter, program):
    failing(system, program, 1, "denied: host is no admin host")
    snapshot = adapter.read(None)
    assert all("no admin host" in note for note in snapshot.notes or ["none"])
    assert (snapshot.limits["main"].denied, len(snapshot.nodes)) == ("", 2)
    system.before_call = lambda _: None
    assert adapter.read(None).notes == []
    system.calls.clear()
    adapter.read(None)
    assert [command[0] for command in system.calls] == ["qstat"]


@pytest.mark.parametrize("program", ["qconf", "qrstat"])
def test_a_rare_command_that_hangs_does_not_slow_every_reading(system, adapter, program):
    failing(system, program, None, "no answer")
    notes = adapter.read(None).notes
    system.calls.clear()
    assert adapter.read(None).notes == notes != []
    assert program not in [command[0] for command in system.calls]


def test_a_queue_without_hosts_may_exist(system, adapter):
    system.edit_output = lambda output: output.replace("main\nqname", "cloud\nmain\nqname", 1)
    assert not adapter.read(None).lists_all_partitions


@pytest.mark.parametrize(
    ("good", "bad", "states", "nodes"),
    [
        ("<JB_submission_time>2", "<JB_submission_time>x", ["unknown", "idle", "ended"], 2),
        (">1024M<", ">1e102<", ["idle", "idle", "ended"], 2),
        ("<slots_total>16", "<slots_total>x", ["idle", "idle", "ended"], 1),
        ("qsub_time    ", "qsub_time    x", ["idle", "idle"], 2),
    ],
)
def test_an_element_that_cannot_be_read_spoils_only_itself(
    system, adapter, good, bad, states, nodes
):
    for state in ("idle", "idle", "done"):
        system.cluster.add(state)
    system.edit_output = lambda output: output.replace(good, bad, 1)
    snapshot = adapter.read(system.cluster.now - 60)
    assert ([job.state for job in snapshot.jobs], len(snapshot.nodes)) == (states, nodes)
    (note,) = snapshot.notes
    assert "could not be read" in note


def test_a_test_submission_that_a_verifier_lets_through_is_deleted(system, adapter, tmp_path):
    answer, scripts = system.answer, []

    def without_verifying(command, env, stdin):
        scripts.append(stdin)
        return answer(command[:-2] if command[0] == "qsub" else command, env, stdin)

    system.answer = without_verifying
    assert adapter.test_submit(launch(tmp_path))
    assert scripts[0].endswith("\nexit 0")
    assert [job for job in adapter.read(None).jobs if job.state is not State.ENDED] == []


def test_a_load_value_is_no_reason_to_fail_a_kind():
    said = "Job 7 requests unknown resource ({})\nverification: no suitable queues"
    assert "cannot judge" in submit.verdict(said.format("mem_free"))
    with pytest.raises(RejectedError, match=r"unknown resource \(gpu\)$"):
        submit.verdict(said.format("gpu"))


@given(st.text("0123456789.:eExX-+KT ") | st.text())
def test_any_amount_is_finite(text):
    assert 0 <= parse_amount(text) < 2**90


def test_folded_lines_and_records_without_a_gap():
    output = "qname a\nhostname n1\nuser_lists x \\\n     y\nhostname n1\nhostname n2\n"
    first = {"qname": "a", "hostname": "n1", "user_lists": "x y"}
    assert parse_records(output) == [first, {"hostname": "n1"}, {"hostname": "n2"}]
    with pytest.raises(ValueError, match="cut off"):
        parse_records(output.partition("     y")[0])
