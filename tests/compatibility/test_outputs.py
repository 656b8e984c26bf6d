"""For the same input, this checkout answers with every key and name that the release does."""

import contextlib
import json
import re
import time
from dataclasses import dataclass

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.compatibility import samples
from tests.compatibility.compare import lost_keys, side_by_side
from tests.compatibility.pool import PATIENCE, SITE, Server
from tests.compatibility.versions import CURRENT, Version, VersionDaemon
from tests.server.sinks.support import Listener
from tests.support import eventually, free_port

TPV_REQUEST = {"destinations": [{"id": SITE}], "job_info": {"tool_id": "bwa", "cores": 1}}
# Each route's path, with a body for a POST.
REQUESTS = [
    ("/", None),
    (f"/site?name={SITE}", None),
    (f"/job?site={SITE}&cluster=main&id=42", None),
    ("/rank?cpus=1", None),
    ("/sign-in", None),
    ("/static/style.css", None),
    ("/metrics", None),
    ("/health", None),
    ("/ready", None),
    ("/jsonrpc", None),
    ("/jsonrpc", {"jsonrpc": "2.0", "id": 1, "method": "hello"}),
    ("/jsonrpc/", [{"jsonrpc": "2.0", "id": 1, "method": "history", "params": [SITE, 0, 1]}]),
    ("/process_data", TPV_REQUEST),
]


@dataclass
class FedServer:
    """A running server that has answered samples.calls()."""

    version: Version
    server: Server
    carbon: Listener
    replies: dict


@pytest.fixture(scope="module")
def servers(release, tmp_path_factory):
    """The release's server and this checkout's."""
    with contextlib.ExitStack() as stack:
        pair = []
        for version in (release, CURRENT):
            carbon = Listener().start()
            stack.callback(carbon.stop)
            settings = f'carbon = "{carbon.address}"\npyglidein_addresses = ["127.0.0.1"]'
            server = Server(tmp_path_factory.mktemp("outputs") / "server", settings)
            pair.append(FedServer(version, stack.enter_context(server), carbon, {}))
        side_by_side(feed, *pair)
        yield pair


def feed(fed):
    def report_as(site, **content):
        token = fed.version.run("token", "add", site, *fed.server.flags).stdout
        fed.server.token_file(site).write_text(token)
        report = {"id": "first", "time": time.time(), "interval": 600, **content}
        fed.server.call("report", role=site, site=site, report=report)

    fed.server.start(fed.version)
    report_as("retired", error="no answer")
    report_as("unreadable", error="no answer")
    for method, (role, params) in samples.calls().items():
        fed.replies[method] = fed.server.reply_to(method, params, role)
    report_as("last", total={"jobs": {"running": 0, "idle": 0}})


def test_the_samples_cover_every_method_and_route_of_the_release(release, tmp_path):
    api = release.describe("released_api", tmp_path)
    assert set(api["methods"]) == set(samples.calls())
    for verb in ("GET", "POST"):
        paths = [path.split("?")[0] for path, body in REQUESTS if bool(body) == (verb == "POST")]
        assert [r for r in api[verb] if not any(re.match(r, path) for path in paths)] == []


@pytest.mark.parametrize("method", samples.calls())
def test_an_rpc_result_keeps_its_keys(servers, method):
    old, new = (each.replies[method] for each in servers)
    if method == "promote":  # neither server is a standby
        assert new["error"]["code"] == old["error"]["code"]
    else:
        assert "result" in old, old
    assert lost_keys(old, new) == []


@pytest.mark.parametrize(
    ("method", "params", "role"),
    [
        ("no_such_method", {}, "admin"),
        ("history", {}, "admin"),
        ("status", {}, None),
        ("set_demand", {"needs": []}, "site"),
        ("hello", {"site": "another"}, "site"),
        ("report", {"site": SITE, "report": {"id": "x", "time": 1}, "protocol": 999}, "site"),
    ],
)
def test_an_rpc_error_keeps_its_code(servers, method, params, role):
    old, new = (each.server.reply_to(method, params, role) for each in servers)
    assert new["error"]["code"] == old["error"]["code"]
    assert lost_keys(old, new) == []


@pytest.mark.parametrize(("path", "body"), REQUESTS)
def test_a_route_answers_alike(servers, path, body):
    for role in ("admin", "site", None):
        old, new = (each.server.request(path, body, role) for each in servers)
        assert (new.status, new.content_type) == (old.status, old.content_type), role
        if role == "admin":
            assert old.status == (400 if (path, body) == ("/jsonrpc", None) else 200)
        if old.content_type == "application/json":
            assert lost_keys(json.loads(old.text), json.loads(new.text)) == []


def graphite_series(fed):
    eventually(lambda: fed.carbon.having(".last."), PATIENCE)  # then all before it has arrived
    return {line.split()[0] for line in fed.carbon.lines if ".last." not in line}


def test_graphite_series_keep_their_names(servers):
    old, new = map(graphite_series, servers)
    for part in (".glideins.useful_share", ".jobs.main.42.", "pyglidein.aachen."):
        assert any(part in name for name in old), part
    assert sorted(old - new) == []


def prometheus_series(fed):
    def labels(sample):
        return [(name, "any" if name == "version" else v) for name, v in sample.labels.items()]

    return {
        (sample.name, family.type, *sorted(labels(sample)))
        for family in text_string_to_metric_families(fed.server.request("/metrics").text)
        for sample in family.samples
    }


def test_prometheus_series_keep_their_names_types_and_labels(servers):
    old, new = map(prometheus_series, servers)
    assert any(("site", SITE) in series for series in old)
    assert sorted(old - new) == []


@pytest.mark.parametrize("command", ["status", "demand", "stats", "rank --dry-run"])
def test_a_servers_json_keeps_its_keys_in_every_mix_of_versions(servers, command):
    def output(pair):
        client, server = pair
        return client.version.json(*command.split(), *server.server.as_admin)

    old, *others = side_by_side(output, *((one, other) for one in servers for other in servers))
    assert [lost_keys(old, other) for other in others] == [[], [], []]


def influx_names(text):
    """Returns each line's measurement and tags, with each of its fields' names."""
    lines = [re.split(r"(?<!\\) ", line) for line in text.splitlines()]
    return {(line[0], name) for line in lines for name in re.findall(r"(\w+)=", line[1])}


@pytest.mark.parametrize("command", ["status", "stats"])
def test_influxdb_lines_keep_their_names(servers, command):
    def names(fed):
        output = fed.version.run(command, "--format", "influx", *fed.server.as_admin).stdout
        return influx_names(output)

    old, new = side_by_side(names, *servers)
    assert old
    assert sorted(old - new) == []


def json_outputs(fed, folder):
    """Returns the JSON of the commands that the test above leaves out, by command."""
    folder.mkdir()
    files = {
        "site.toml": f'site = "{SITE}"\nscheduler = "local"\nstate_dir = "state"',
        "queue.csv": samples.GXADMIN_QUEUE,
        "log.swf": samples.WORKLOAD_LOG,
        "pyglidein.config": samples.PYGLIDEIN_SITE_FILE,
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    version, server, site = fed.version, fed.server, ["--config", folder / "site.toml"]
    as_site = ["--server", server.url, "--token-file", server.token_file("site")]
    version.run("local", "submit", *site, "--hold", "true")
    arguments = {
        "local list": site,
        "snapshot": site,
        "doctor": ["site", *site, *as_site],
        "token list": server.flags,
        "import gxadmin": [folder / "queue.csv", *server.as_admin],
        "backtest": [folder / "log.swf"],
        "migrate": [folder / "pyglidein.config"],
    }
    outputs = {name: version.json(*name.split(), *rest) for name, rest in arguments.items()}
    return outputs | {"demo": first_status_of_demo(version, folder)}


def first_status_of_demo(version, folder):
    """Returns it without the sites, whose numbers depend on the moment."""
    arguments = ["demo", "--json", "--listen", f"127.0.0.1:{free_port()}"]
    demo = VersionDaemon(version, folder / "demo.log", arguments).start()
    try:
        line = eventually(lambda: re.search(r"^(\{.*\})\n", demo.log, re.MULTILINE), PATIENCE)[1]
    finally:
        demo.stop()
    return dict.fromkeys(json.loads(line))


def test_the_other_commands_json_keeps_its_keys(servers, release, tmp_path):
    runs = zip(servers, (tmp_path / "old", tmp_path / "new"), strict=True)
    old, new = side_by_side(lambda run: json_outputs(*run), *runs)
    assert lost_keys(old, new) == []
    commands = release.describe("commands")
    with_json = {name for name, command in commands.items() if "--json" in command["options"]}
    assert with_json == {f"glideway {name}" for name in (*old, "status", "demand", "stats", "rank")}
