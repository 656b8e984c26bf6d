"""The built-in sinks' rows in `glideway doctor`."""

from glideway.common.config import loader
from glideway.server import doctor
from glideway.server.settings import ServerSettings
from tests.server.sinks.support import Listener
from tests.support import free_port


def results(folder, text):
    """Returns the rows that follow the server's own, of which TLS is the last."""
    own = f'state_dir = "state"\nlisten = "127.0.0.1:{free_port()}"'
    (folder / "server.toml").write_text(f"{own}\n{text}")
    found = doctor.findings(loader.load(ServerSettings, folder / "server.toml"))
    rows = [(each.check, each.result) for each in found]
    return rows[rows.index(("TLS", "ok")) + 1 :]


def test_only_graphite_is_checked_when_nothing_is_configured(tmp_path):
    assert results(tmp_path, "") == [("statsd", "warning"), ("Carbon", "warning")]


def test_each_sink_is_checked_in_a_fixed_order(tmp_path, running):
    address = running(Listener().start()).address
    dead = f"http://127.0.0.1:{free_port()}"
    text = f"""
        statsd = "{address}"
        carbon = "{address}"
        galaxy_job_conf = "missing.yml"
        [machine_reports]
        opensearch = "{dead}"
        logstash = "{address}"
        [influxdb]
        url = "{dead}"
        database = "d"
        user = "me"
        password_file = "missing"
    """
    assert results(tmp_path, text) == [
        ("statsd", "ok"),
        ("Carbon", "ok"),
        ("InfluxDB", "failed"),
        ("amqp", "failed"),
        ("Logstash", "ok"),
        ("OpenSearch", "failed"),
    ]
