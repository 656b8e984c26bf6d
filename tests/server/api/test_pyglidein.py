import asyncio
import json
import re
import time
from ipaddress import ip_network

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tornado.httpclient import HTTPClientError

from glideway.cli import tables
from glideway.common.config.loader import load
from glideway.common.errors import ConfigError
from glideway.common.messages.calls import ErrorCode, NoParameters
from glideway.common.messages.glideins import Demand, Need, Shape
from glideway.common.messages.report import Report
from glideway.common.messages.status import Status
from glideway.server.api.methods import pyglidein
from glideway.server.auth.authenticator import Authenticator
from glideway.server.auth.caller import Caller
from glideway.server.auth.rate_limit import RateLimit
from glideway.server.settings import ServerSettings
from glideway.server.sinks.graphite.series import pyglidein_gauges
from glideway.server.storage.store import SiteRecord
from tests.builders import report, request

pytestmark = pytest.mark.gen_test(timeout=30)
NONE_IDLE = 86_400_000_000_000
SITE = "pyglidein:iceloginorg"


def configured(**settings):
    return pytest.mark.parametrize("server_settings", [settings], indirect=True)


allowed = configured(pyglidein_addresses=[ip_network("127.0.0.0/8")])


def monitoring(uuid="ice@login.org", **metrics):
    return request("monitoring", {"uuid": uuid, "timestamp": 5, "metrics": metrics}, id=0)


def series(service):
    return dict(pyglidein_gauges("py", SITE, service.sites[SITE].latest))


@allowed
async def test_get_state_shows_all_demand_with_one_row_a_size(peer, service):
    needs = [
        Need(Shape(2, 4000, 100, 1, walltime=60, os="el9"), 3),
        Need(Shape(2, 4000, 100, 1, walltime=90, os="el9"), 4),
        Need(Shape(), 1),
        Need(Shape(), 4),  # another class of the same shape
        Need(Shape(os="el9"), 1),
        Need(Shape(8, 10, 10, os="el 9"), 5),
    ]
    assert (await peer().ask(request("get_state")))["result"] == []
    service.coordinator.set_demand(Demand(time.time(), needs))
    assert (await peer().ask(request("get_state")))["result"] == [
        {"cpus": 2, "memory": 4000, "disk": 100, "gpus": 1, "os": "el9", "count": 7},
        {"cpus": 1, "memory": 2000, "disk": 10000, "gpus": 0, "os": None, "count": 6},
        {"cpus": 8, "memory": 10, "disk": 10, "gpus": 0, "os": None, "count": 5},
    ]


@allowed
async def test_monitoring_is_stored_and_keeps_pyglideins_paths(peer, service, store):
    call = monitoring(
        glideins_idle={"Cluster": 0, "gpu.big": 4},
        glideins_running={"gpu.big": 7},
        glideins_launched={"gpu.big": 2},
        avg_idle_time={"Cluster": 30},
        min_idle_time={"Cluster": NONE_IDLE},
        later={"Cluster": [1]},
    )
    assert await peer().ask(call) == {"jsonrpc": "2.0", "result": "", "id": 0}
    zeros = ("launched", "running", "idle", "min_idle_time", "max_idle_time")
    assert series(service) == {
        **{f"py.iceloginorg.Cluster.glideins.{name}": 0 for name in zeros},
        "py.iceloginorg.Cluster.glideins.avg_idle_time": 30,
        "py.iceloginorg.gpu.big.glideins.launched": 2,
        "py.iceloginorg.gpu.big.glideins.running": 7,
        "py.iceloginorg.gpu.big.glideins.idle": 4,
    }
    [status] = (await peer("grafana", "reader").ask(request("status")))["result"]["sites"]
    assert (status["site"], status["state"]) == (SITE, "online")
    assert status["total"]["glideins"]["running"] == 7

    [stored] = store.sites()
    records, heard = {SITE: stored, "cedar": SiteRecord("cedar", stored.latest)}, stored.latest.time
    assert pyglidein.waiting_glideins(records, heard + 10) == [(pytest.approx(40), 4)]
    assert pyglidein.waiting_glideins(records, heard + 901) == []


@pytest.mark.parametrize("idle", [3, "3", 3.5, {"Cluster": 3}])
@configured(no_auth=True)
async def test_the_older_form_works_and_so_does_no_auth(peer, service, idle):
    call = request("monitoring", {"uuid": "ice@login.org", "glideins_idle": idle})
    assert (await peer().ask(call))["result"] == ""
    assert series(service)["py.iceloginorg.Cluster.glideins.idle"] == 3
    assert (await peer().ask(request("get_state")))["result"] == []
    as_client = request("report", {"site": SITE, "report": report()})
    assert (await peer().ask(as_client))["error"]["code"] == ErrorCode.FORBIDDEN


@allowed
async def test_an_allowed_address_can_do_nothing_else(peer, service):
    for method in service.methods.keys() - {"get_state", "monitoring"}:
        error = (await peer().ask(request(method)))["error"]
        assert error["code"] == -32601 and "a token is needed" in error["data"]
    with pytest.raises(HTTPClientError, match="401"):
        await peer().connect()
    assert (await peer(Authorization="Bearer old").post(monitoring())).code == 401
    assert "error" in await peer("cedar").ask(monitoring())
    assert service.sites == {}


@configured(pyglidein_addresses=[ip_network("192.0.2.0/24")])
async def test_other_addresses_need_a_token(peer):
    assert (await peer(**{"X-Real-Ip": "192.0.2.1"}).post(request("get_state"))).code == 401


@allowed
async def test_clients_and_partitions_are_bounded(peer, service, monkeypatch):
    monkeypatch.setattr(pyglidein, "MAX_CLIENTS", 2)
    replies = await peer().ask([monitoring(name) for name in "abca"])
    assert ["result" in reply for reply in replies] == [True, True, False, True]
    wide = monitoring("a", glideins_idle={f"p{number}": 1 for number in range(33)})
    for call in (wide, monitoring("@."), monitoring("a" * 200), request("monitoring")):
        assert (await peer().ask(call))["error"]["code"] == ErrorCode.INVALID_PARAMS
    assert sorted(service.sites) == ["pyglidein:a", "pyglidein:b"]


@pytest.fixture
def admin(peer):
    caller = peer("operator", "admin")
    return lambda method, **params: caller.ask(request(method, params))


@pytest.fixture
def one_round(service, http_port):
    """Makes the two calls of a pyglidein client's round, and returns the demand that it got."""
    service.coordinator.set_demand(Demand(time.time(), [Need(Shape(), 5)]))

    async def run(uuid="ice@login.org", address="127.0.0.1", **counts):
        async def call(body):
            reader, writer = await asyncio.open_connection(
                "127.0.0.1", http_port, local_addr=(address, 0)
            )
            text = json.dumps(body)
            head = f"POST /jsonrpc HTTP/1.0\r\nHost: 127.0.0.1\r\nContent-Length: {len(text)}"
            writer.write(f"{head}\r\n\r\n{text}".encode())
            reply = await reader.read()
            writer.close()
            return json.loads(reply.partition(b"\r\n\r\n")[2])["result"]

        state = await call(request("get_state", {}))
        zeros = {name: {"Cluster": 0} for name in pyglidein._FIELDS}
        await call(monitoring(uuid, **zeros | (counts if state else {})))
        return sum(row["count"] for row in state)

    return run


async def table(admin, capsys):
    tables.show(tables.status_view(msgspec.convert((await admin("status"))["result"], Status)))
    return " ".join(capsys.readouterr().out.split())


@allowed
async def test_status_shows_the_numbers_as_those_of_glideins(one_round, admin, peer, capsys):
    waits = {"min_idle_time": 10, "avg_idle_time": 30, "max_idle_time": 50}
    await one_round(glideins_launched=2, glideins_running=7, glideins_idle=4, **waits)
    await peer().ask(request("monitoring", {"uuid": "old", "glideins_idle": 3}))
    shown = await table(admin, capsys)
    assert re.search(rf"{SITE} \(glideins only\) online \S+ 2 7 4 10s/30s/50s pyglidein:old", shown)
    assert "?" not in shown
    new, old = (site["total"] for site in (await admin("status"))["result"]["sites"])
    assert (new["jobs"], new["capacity"]) == (None, None)
    assert old["glideins"] == {"running": 0, "idle": 3}


@allowed
async def test_what_a_client_did_not_count_is_not_shown_as_zero(one_round, admin, service, capsys):
    await one_round(glideins_running={"Cluster": 0, "gpu": 7})
    assert "does not count the idle glideins of gpu" in await table(admin, capsys)
    await one_round()
    assert service.sites[SITE].latest.total.glideins.running == 0
    service.coordinator.set_demand(Demand(time.time(), []))
    await one_round(glideins_running=7)
    [site] = (await admin("status"))["result"]["sites"]
    assert (site["total"]["glideins"], site["partitions"]) == (None, {})
    assert "only while it gets demand" in await table(admin, capsys)
    assert series(service)["py.iceloginorg.Cluster.glideins.running"] == 0


@allowed
async def test_a_drained_client_alone_gets_no_demand(one_round, admin, peer, service, store):
    assert [await one_round(), await one_round("other", "127.0.0.2")] == [5, 5]
    assert "result" in await admin("drain", site=SITE)
    assert [await one_round(), await one_round("other", "127.0.0.2")] == [0, 5]
    assert (await admin("get_state"))["result"]

    restarted = pyglidein.PyglideinMethods(
        service.settings, {each.name: each for each in store.sites()}, service.coordinator
    )
    caller = Caller("site", "pyglidein", RateLimit(9), address="127.0.0.1")
    assert await restarted.get_state(caller, NoParameters()) == []

    assert [await one_round(address="127.0.0.3") for _ in range(2)] == [5, 0]
    assert await one_round("newcomer") == 0
    assert f"same address as {SITE}" in service.sites["pyglidein:newcomer"].latest.notes[-1]
    await admin("undrain", site=SITE)
    assert await one_round() == 5


@pytest.mark.parametrize(("hours", "jobs"), [(47, 0), (49, 5)])
@allowed
async def test_demand_stops_one_walltime_before_a_downtime(one_round, admin, hours, jobs):
    await one_round()
    start = time.time() + hours * 3600
    assert "result" in await admin("drain", site=SITE, start=start, end=start + 60)
    assert await one_round() == jobs


@allowed
async def test_a_drain_that_would_not_work_is_refused(one_round, admin, peer, service):
    async def refusal(**options):
        return (await admin("drain", site=SITE, **options))["error"]["data"]

    await peer().ask(monitoring())
    assert "has not seen it ask for demand" in await refusal()
    await one_round()
    assert "leave out --retire" in await refusal(retire=True)
    await one_round("twin")
    assert "127.0.0.1, as pyglidein:twin does" in await refusal()
    assert not service.coordinator.downtimes
    await admin("forget", site="pyglidein:twin")
    assert "result" in await admin("drain", site=SITE)


values = st.none() | st.floats(allow_nan=False, allow_infinity=False) | st.text() | st.just("nan")


@given(st.dictionaries(st.text(min_size=1, max_size=9), values, max_size=4) | values)
def test_any_metric_gives_a_valid_report_and_plain_paths(metric):
    metrics = pyglidein._Metrics(glideins_idle=metric, min_idle_time=metric)
    stored = msgspec.json.decode(msgspec.json.encode(pyglidein._report(metrics, 1, 1)), type=Report)
    for path, _ in pyglidein_gauges("py", SITE, stored):
        assert re.fullmatch(r"py\.iceloginorg(\.[\w-]+)+\.glideins\.\w+", path, re.ASCII)


def test_addresses_are_read_as_networks(tmp_path):
    file = tmp_path / "server.toml"
    file.write_text(f"pyglidein_addresses = {json.dumps(['192.0.2.7', '2001:db8::/32'])}")
    settings = load(ServerSettings, file)
    networks, auth = settings.pyglidein_addresses, Authenticator(settings, None)
    hosts = ["192.0.2.7", "::ffff:192.0.2.7", "2001:db8::1", "192.0.2.8", ""]
    let_in = [bool(auth.by_address(host, networks, "site", "pyglidein")) for host in hosts]
    assert let_in == [1, 1, 1, 0, 0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('pyglidein_addresses = ["login.example.org"]', "not an address or a network"),
        ('pyglidein_addresses = "192.0.2.7"\npyglidein_namespace = "glideway"', "overlaps"),
    ],
)
def test_bad_settings_are_explained(tmp_path, text, cause):
    (tmp_path / "server.toml").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        load(ServerSettings, tmp_path / "server.toml")
