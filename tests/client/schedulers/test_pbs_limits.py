"""What the queues of PBS and Torque allow our account, which is "pilot"."""

import json
import os
import pwd

import pytest

from glideway.client.glidein_settings import Kind
from glideway.client.glideins.limits.fitting import fit
from glideway.client.monitoring.metrics import summarize
from glideway.client.schedulers.base import Account
from glideway.client.schedulers.pbs.limits import Policy
from glideway.client.snapshot import Limit, Limits
from glideway.common.runner import Runner
from tests.client.schedulers.standins import Cluster, stand_in
from tests.fixtures.schedulers.recording import replay
from tests.support import shared_data

HOUR = {"resources_max.walltime": "01:00:00"}
DAY = {"resources_max.walltime": "24:00:00"}
CLOSED = {"enabled": "False"}
ROUTE_ONLY = {"from_route_only": "True"}


def route(destinations):
    return {"queue_type": "Route", "route_destinations": destinations}


def acl(users=None, groups=None):
    for_users = {"acl_user_enable": "True", "acl_users": users} if users else {}
    return for_users | ({"acl_group_enable": "True", "acl_groups": groups} if groups else {})


@pytest.fixture(params=["pbs", "torque"])
def system(request):
    return stand_in(request.param, Cluster())


def test_the_queues_maximum_replaces_the_servers(system, adapter):
    system.server = HOUR | {"resources_max.mem": "2gb", "default_queue": "main"}
    system.queues = {"long": DAY | {"resources_max.ngpus": 0}}
    snapshot = adapter.read(None)
    memory = Limit(2048, "the server's resources_max.mem")
    assert adapter.limits_for(Kind(), "", snapshot) == Limits(
        max_walltime=Limit(3600, "the server's resources_max.walltime"), max_memory_mb=memory
    )
    assert snapshot.limits["long"] == Limits(
        max_walltime=Limit(86400, "the queue's resources_max.walltime"),
        max_memory_mb=memory,
        max_gpus=Limit(0, "the queue's resources_max.ngpus"),
    )


@pytest.mark.parametrize(("name", "cpus"), [("pbs", (2, 8)), ("torque", (4, 16))])
def test_each_product_counts_cpus_by_its_own_resource(tmp_path, name, cpus):
    system = stand_in(name, Cluster())
    system.queues["main"] = {"resources_min.ncpus": 2, "resources_max.ncpus": 8}
    system.queues["main"] |= {"resources_min.procct": 4, "resources_max.procct": 16}
    limits = system.adapter(tmp_path).read(None).limits["main"]
    assert (limits.min_cpus.amount, limits.max_cpus.amount) == cpus


@pytest.mark.parametrize(
    ("rule", "most"),
    [
        ({"max_run_res.mem": "[u:PBS_GENERIC=1gb]"}, 1024),
        ({"max_run_res.mem": "[u:PBS_GENERIC=1gb],[u:pilot=3gb]"}, 3072),
        ({"max_run_res.mem": "[o:PBS_ALL=2gb], [u:pilot=3gb]"}, 2048),
        ({"max_run_res.mem": "[u:alice=1gb],[g:PBS_GENERIC=1gb]"}, None),
        ({"max_user_res.mem": "1gb", "resources_max.mem": "2gb"}, 1024),
        ({"resources_max.mem": "lots"}, None),
    ],
)
def test_a_bound_on_all_our_jobs_bounds_each(system, adapter, rule, most):
    system.queues["main"] = rule
    limit = adapter.read(None).limits["main"].max_memory_mb
    assert (limit and limit.amount) == most


@pytest.mark.parametrize(
    ("queue", "cause"),
    [
        (CLOSED, "disabled"),
        ({"started": "False"}, ""),
        ({"max_run": "[u:PBS_GENERIC=0]"}, "max_run"),
        ({"max_run": "[u:PBS_GENERIC=0],[u:pilot=5]"}, ""),
        ({"disallowed_types": "interactive,batch"}, "disallowed_types"),
        (acl("alice,pilot2@*"), "acl_users"),
        (acl("alice") | {"acl_user_enable": "False"}, ""),
        (acl("+pilot@login1"), ""),
        (acl("-pilot,+"), "acl_users"),
        (acl("-pilot@elsewhere,+"), ""),
        (acl("-alice"), "acl_users"),
        (acl(groups="chemistry"), "acl_groups"),
        (acl(groups="chemistry,physics"), ""),
        (acl(groups="chemistry, domain users"), ""),
        (acl(groups="other users"), "acl_groups"),
        (acl("alice", "physics"), "acl_users"),
        (acl("alice", "physics") | {"acl_logic_or": "True"}, ""),
        (ROUTE_ONLY, "no routing queue"),
    ],
)
def test_who_may_use_a_queue(queue, cause):
    queues = {"q": {"queue_type": "Execution"} | queue}
    denied = (
        Policy({}, queues, "pilot", {"users", "physics", "domain users"}, "ncpus")
        .limits()["q"]
        .denied
    )
    assert (cause in denied, bool(denied), "pilot" in denied) == (True, bool(cause), False)


def test_a_node_is_free_only_while_one_of_its_queues_is_ours(system, adapter):
    system.queues = {"main": acl("alice"), "other": {}}
    assert summarize(adapter.read(None))[0].capacity.cpus.free
    system.queues["other"] = CLOSED
    assert not summarize(adapter.read(None))[0].capacity.cpus.free


def test_groups_come_from_id_and_are_not_guessed(system, tmp_path):
    system.queues["main"] = acl(groups="no-such-group")
    answer = system.answer

    def with_the_real_id(command, env, stdin):
        return Runner(60).run(command) if command[0] == "id" else answer(command, env, stdin)

    system.answer = with_the_real_id
    known, unknown = system.adapter(tmp_path), system.adapter(tmp_path)
    known.account = Account(os.getuid(), pwd.getpwuid(os.getuid()).pw_name)
    unknown.account = Account(1, "no-such-user")
    assert "acl_groups" in known.read(None).limits["main"].denied
    snapshot = unknown.read(None)
    assert (snapshot.limits["main"].denied, len(snapshot.nodes)) == ("", 1)
    assert "`id`" in snapshot.notes[0]
    assert "no-such-user" not in snapshot.notes[0]


@pytest.mark.parametrize(
    ("destinations", "seconds", "denied"),
    [
        ("short", 3600, False),
        ("short,long", 86400, False),
        ("short,closed", 3600, False),
        ("onward", 3600, False),
        ("short,main", None, False),
        ("short,far@elsewhere", None, False),
        ("short,in", None, False),
        ("closed", None, True),
    ],
)
def test_a_routing_queue_allows_what_any_destination_does(
    system, adapter, destinations, seconds, denied
):
    system.queues = {"short": HOUR, "long": DAY, "closed": DAY | CLOSED}
    system.queues |= {"in": route(destinations), "onward": route("short")}
    limits = adapter.read(None).limits["in"]
    assert (limits.max_walltime and limits.max_walltime.amount) == seconds
    assert bool(limits.denied) == denied


def test_a_route_only_queue_runs_our_jobs_but_takes_no_glidein_directly(system, adapter):
    system.queues = {"in": route("main"), "main": ROUTE_ONLY}
    snapshot = adapter.read(None)
    assert snapshot.limits["main"].denied == adapter.limits_for(Kind(), "in", snapshot).denied == ""
    assert "from_route_only" in adapter.limits_for(Kind(), "main", snapshot).denied


@pytest.mark.parametrize(
    ("queue", "kind", "expected"),
    [
        ("main", {}, (3600, 1024, False)),
        ("", {"directives": ["#PBS -q long"]}, (86400, None, False)),
        ("main", {"directives": ["#PBS -q long"]}, (3600, 1024, False)),
        ("main", {"submit_arguments": ["-qlong"]}, (86400, None, False)),
        ("main", {"directives": ["#PBS -l walltime=10:00"]}, (None, 1024, False)),
        ("main", {"size_directives": ["#PBS -l walltime={walltime_hms}"]}, (3600, None, False)),
        ("main", {"directives": ["#PBS -l place=pack:exclhost"]}, (3600, 1024, True)),
        ("main", {"submit_arguments": ["-l", "naccesspolicy=SINGLEJOB"]}, (3600, 1024, True)),
        ("main", {"directives": ["#PBS -l 'unclosed"]}, (3600, 1024, False)),
    ],
)
def test_a_kinds_own_options_count(system, adapter, queue, kind, expected):
    system.queues = {"main": HOUR | {"resources_max.mem": "1gb"}, "long": DAY}
    limits = adapter.limits_for(Kind(**kind), queue, adapter.read(None))
    amounts = (limit and limit.amount for limit in (limits.max_walltime, limits.max_memory_mb))
    assert (*amounts, limits.whole_nodes) == expected


def test_a_queue_that_hands_out_whole_nodes(system, adapter):
    defaults = {"resources_default.place": "excl", "resources_default.naccesspolicy": "singlejob"}
    system.queues = {"whole": defaults, "in": route("whole")}
    limits = adapter.read(None).limits
    assert {name for name in limits if limits[name].whole_nodes} == {"whole", "in"}


def test_a_queue_is_unknown_only_if_the_queues_were_read(system, adapter):
    assert "no such queue" in adapter.limits_for(Kind(), "typo", adapter.read(None)).denied
    system.edit_output = lambda output: "" if "-Q" in system.calls[-1] else output
    assert adapter.limits_for(Kind(), "typo", adapter.read(None)) == Limits()


def test_the_recorded_queues():
    snapshot = replay("pbs-states")
    assert (snapshot.default_partition, snapshot.lists_all_partitions) == ("workq", True)
    assert [name for name, limits in snapshot.limits.items() if limits.denied] == ["disabled"]
    assert not any(limits.denied for limits in replay("torque-states").limits.values())


def test_the_captured_queues_of_a_large_site():
    queues = json.loads(shared_data("captures/pbspro/qstat-Q-f.json").read_text())["Queue"]
    limits = Policy({}, queues, "user44", {"users"}, "ncpus").limits()
    assert (limits["sandbox"].denied, limits["sandbox"].max_walltime.amount) == ("", 86400)
    assert (limits["small"].denied, limits["small"].max_walltime.amount) == ("", 43200)
    assert "acl_users" in limits["validation"].denied
    assert "acl_groups" in limits["visualization"].denied


@pytest.mark.parametrize(("walltime", "offered"), [(3600, True), (3601, False)])
def test_no_glidein_goes_to_a_route_that_would_drop_it(system, adapter, walltime, offered):
    system.queues = {"deadend": route("short"), "short": HOUR}
    snapshot, kind = adapter.read(None), Kind(walltime=walltime)
    found = fit("a", kind, "deadend", adapter.limits_for(kind, "deadend", snapshot), snapshot, 60)
    assert found.offered == offered
    assert offered or "its destination's resources_max.walltime" in found.problem.message
