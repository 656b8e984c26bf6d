"""What a pyglidein client sends ends up in real Graphite, where pyglidein's server put it."""

import json
import urllib.request

from tests.builders import request
from tests.support import eventually
from tests.system.graphite import STOCK_FLAGS, render


def test_the_graphite_paths_are_pyglideins(start_server, tmp_path):
    config = tmp_path / "server.toml"
    config.write_text('pyglidein_addresses = ["127.0.0.0/8"]')
    server = start_server("--config", config, *STOCK_FLAGS)
    metrics = {
        "glideins_launched": {"Cluster": 0, "gpu": 2},
        "glideins_running": {"Cluster": 0, "gpu": 7},
        "glideins_idle": {"Cluster": 0, "gpu": 4},
        "min_idle_time": {"Cluster": 86_400_000_000_000},
        "avg_idle_time": {"Cluster": 30},
        "max_idle_time": {"Cluster": 50},
    }
    call = request("monitoring", {"uuid": "ice@log-in.org", "timestamp": 5, "metrics": metrics})
    post = urllib.request.Request(
        f"http://127.0.0.1:{server.port}/jsonrpc",
        json.dumps(call).encode(),
        {"Content-type": "application/json"},
    )
    with urllib.request.urlopen(post, timeout=30) as reply:
        assert json.load(reply)["result"] == ""

    expected = {
        f"pyglidein.iceloginorg.{partition}.glideins.{name.removeprefix('glideins_')}": [value]
        for name, values in (metrics | {"min_idle_time": {"Cluster": 0}}).items()
        for partition, value in values.items()
    }

    def stored():
        found = render("pyglidein.*.*.glideins.*")
        return {path: [value for _, value in points] for path, points in found.items()}

    eventually(lambda: stored() == expected, timeout=60)
    assert render("stats.gauges.pyglidein.*.*.glideins.*") == {}
