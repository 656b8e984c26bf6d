import json
import re
import time
from ipaddress import ip_network

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tornado.httpclient import HTTPClientError

from glideway.common.config.loader import load
from glideway.common.errors import ConfigError
from glideway.common.messages.calls import ErrorCode
from glideway.common.messages.glideins import Demand, Need, Shape
from glideway.common.messages.report import Report
from glideway.server.api.methods import pyglidein
from glideway.server.auth.authenticator import Authenticator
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
        Need(Shape(os="el9"), 1),
        Need(Shape(8, 10, 10, os="el 9"), 5),
    ]
    assert (await peer().ask(request("get_state")))["result"] == []
    service.coordinator.set_demand(Demand(time.time(), needs))
    assert (await peer().ask(request("get_state")))["result"] == [
        {"cpus": 2, "memory": 4000, "disk": 100, "gpus": 1, "os": "el9", "count": 7},
        {"cpus": 1, "memory": 2000, "disk": 10000, "gpus": 0, "os": None, "count": 2},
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
        assert (await peer().ask(request(method)))["error"]["code"] == -32601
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
    assert [bool(auth.rate_of_network(host, networks)) for host in hosts] == [1, 1, 1, 0, 0]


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
