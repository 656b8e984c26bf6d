"""Real Slurm, clients, RabbitMQ with three virtual hosts, a server and InfluxDB."""

import asyncio
import contextlib
import signal
import socket
import sqlite3
import time

import msgspec
import pytest
import yaml

from glideway.client.delivery.amqp import BrokerClient
from glideway.client.settings import ClientSettings
from glideway.common.errors import LinkError
from glideway.common.messages.calls import MAX_MESSAGE_BYTES, ReportCall
from glideway.common.messages.job_events import Finished
from tests.builders import report
from tests.pulsar import producer_message, write_app, write_job_conf
from tests.support import eventually, glideway, glideway_json
from tests.system import slurm
from tests.system.influxdb import influxdb  # noqa: F401
from tests.system.rabbitmq import SITES, rabbitmq, running_broker  # noqa: F401
from tests.system.slurm import slurm_queue  # noqa: F401


class Galaxy:
    """The sites' and the server's side of one broker."""

    def __init__(self, folder, broker, start_server):
        self.folder, self.broker, self._start_server = folder, broker, start_server

    def start_server(self, settings="", **other_urls):
        urls = other_urls | {site: self.broker.url(site) for site in SITES}
        write_job_conf(self.folder / "job_conf.yml", urls)
        self.config = self.folder / "server.toml"
        self.config.write_text(f'galaxy_job_conf = "job_conf.yml"\n{settings}')
        return self._start_server("--no-auth", "--config", self.config)

    def flags(self, site, url=None, scheduler="slurm", **options):
        app = write_app(self.folder / f"{site}.yml", url or self.broker.url(site), **options)
        return ["--pulsar-config", app, "--scheduler", scheduler, "--state-dir", self.folder / site]

    def report_once(self, site, **options):
        return glideway("client", "--once", *self.flags(site, **options), check=False)


@pytest.fixture
def galaxy(tmp_path, rabbitmq, start_server, daemons):  # noqa: F811
    yield Galaxy(tmp_path, rabbitmq, start_server)
    assert not [daemon for daemon in daemons if "s3cret" in daemon.log]


def health(server, name):
    return next(row for row in server.status()["sinks"] if row["name"] == name)


def ranked(server):
    ranking = glideway_json("rank", "--dry-run", "--server", server.url)
    return {each["site"] for each in ranking["ranked"]}


def our_message(site, **fields):
    return msgspec.to_builtins(ReportCall(site, report(**fields)))


@pytest.mark.usefixtures("slurm_queue")
def test_free_capacity_reaches_influxdb_until_a_producer_stops(galaxy, influxdb, start_daemon):  # noqa: F811
    def shows(destination, **expected):
        def check():
            assert {field: influxdb.last(field, destination) for field in expected} == expected
            return True

        eventually(check, timeout=60, pause=0.3)

    slurm.sbatch("--cpus-per-task=2", "--mem=1500", "--array=1-3")
    slurm.wait_until_running(3)
    server = galaxy.start_server(influxdb.settings)
    client = start_daemon("client", *galaxy.flags("de01"), "--interval", 1)
    assert galaxy.report_once("it02").returncode == 0
    galaxy.broker.publish("be03", producer_message("be03"))

    for name in ("de01", "it02", "pulsar_de01_tpv"):
        shows(name, unclaimed_cpus=10, unclaimed_memory=27500, destination_status="online")
    shows("be03", unclaimed_cpus=40, unclaimed_memory=200000, destination_status="online")
    assert ranked(server) == {f"pulsar_{site}_tpv" for site in SITES}
    assert server.site("be03")["total"]["jobs"] is None

    assert client.stop() == 0
    shows("de01", destination_status="offline")
    eventually(lambda: ranked(server) == {"pulsar_it02_tpv", "pulsar_be03_tpv"}, timeout=60)
    shows("it02", destination_status="online")


def test_restarts_of_the_broker_and_influxdb_lose_nothing(galaxy, influxdb, start_daemon):  # noqa: F811
    def in_influxdb(site):
        text = "SELECT unclaimed_cpus FROM htcondor_cluster_usage WHERE destination_id = $name"
        return [row["time"] for row in influxdb.query(text, name=site)]

    server = galaxy.start_server(influxdb.settings)
    client = start_daemon("client", *galaxy.flags("de01"), "--interval", 1)
    assert galaxy.report_once("it02").returncode == 0
    eventually(lambda: in_influxdb("it02") and in_influxdb("de01"), timeout=60)

    influxdb.stop()
    assert galaxy.report_once("it02").returncode == 0  # waits in the server
    eventually(lambda: len(server.history("it02")) == 2)
    server.process.send_signal(signal.SIGSTOP)
    assert galaxy.report_once("it02").returncode == 0  # waits in the broker
    galaxy.broker.publish("be03", producer_message("be03"))
    galaxy.broker.kill()
    server.process.send_signal(signal.SIGCONT)
    refused = galaxy.report_once("it02")  # waits in the spool
    assert refused.returncode == 1
    assert "the report waits in the spool" in refused.stderr
    eventually(lambda: health(server, "amqp:it02")["error"])
    eventually(lambda: "reports wait in the spool" in client.log)

    down = time.time()
    galaxy.broker.start()
    up = time.time()
    influxdb.start()
    assert galaxy.report_once("it02").returncode == 0
    eventually(lambda: len(in_influxdb("it02")) == 5, timeout=90)
    eventually(lambda: len(in_influxdb("be03")) == 1, timeout=60)
    eventually(lambda: in_influxdb("de01")[-1] > up * 1000, timeout=60)
    made = [round(each.time * 1000) for each in server.history("de01") if each.time < up]
    assert in_influxdb("de01")[: len(made)] == made
    assert [at for at in made if at > down * 1000], "the reports of the outage are missing"
    assert health(server, "amqp:it02") == {"name": "amqp:it02", "error": None, "backlog": 0}


def test_bad_messages_and_a_dead_broker_hold_up_nothing(galaxy):
    finished = [Finished(tool="bwa", partition="main", wait=1, run=2, succeeded=True)]
    ours, old = (
        our_message("de01", finished=finished),
        producer_message("it02", querytime=time.time() - 601),
    )
    bad = [b"\xff{", b"", b"x" * (MAX_MESSAGE_BYTES + 1), our_message("be03")]
    bad += [producer_message("be03"), our_message("de01", total=None)]
    for body in [*bad, ours, ours]:
        galaxy.broker.publish("de01", body)
    for body in (old, old):
        galaxy.broker.publish("it02", body)

    with socket.create_server(("127.0.0.1", 0)) as silent:
        server = galaxy.start_server(dead=galaxy.broker.url("dead", silent.getsockname()[1]))
        eventually(lambda: galaxy.broker.waiting("de01") == galaxy.broker.waiting("it02") == 0)
        eventually(lambda: health(server, "amqp:de01")["backlog"] == 0)
    assert [len(server.history(site)) for site in SITES] == [1, 1, 0]
    assert (server.site("it02")["state"], ranked(server)) == ("offline", {"pulsar_de01_tpv"})
    assert server.site("be03")["cause"] == "has never reported"
    tools = glideway_json("stats", "--server", server.url)["tools"]
    assert {(row["destination"], row["count"]) for row in tools} == {
        ("de01", 1),
        ("pulsar_de01_tpv", 1),
    }
    assert "6 set aside" in health(server, "amqp:de01")["error"]
    eventually(lambda: "/pulsar/dead" in (health(server, "amqp:dead")["error"] or ""))

    doctor = glideway_json("doctor", "server", "--config", galaxy.config, check=False)
    results = {each["check"]: each["result"] for each in doctor}
    assert (results["amqp:dead"], results["amqp:de01"]) == ("failed", "ok")


def test_a_message_stays_with_the_broker_until_it_is_stored(galaxy):
    server = galaxy.start_server()
    server.status()  # it has opened its database
    with contextlib.closing(sqlite3.connect(server.state_dir / "server.db")) as database:
        database.execute("BEGIN IMMEDIATE")
        galaxy.broker.publish("de01", our_message("de01"))
        eventually(lambda: galaxy.broker.waiting("de01") == 0)
        server.kill()
    eventually(lambda: galaxy.broker.waiting("de01") == 1)
    server.start()
    eventually(lambda: len(server.history("de01")) == 1)


def test_a_report_that_the_broker_does_not_have_is_an_error(galaxy, tmp_path):
    app = write_app(tmp_path / "app.yml", galaxy.broker.url("de01"))
    client = BrokerClient(ClientSettings(pulsar_config=app, network_timeout=3))

    async def send_through_faults():
        await client.connect()
        galaxy.broker.delete_queue("de01")
        with pytest.raises(LinkError, match="NO_ROUTE"):
            await client.send(report())
        await client.send(report())
        assert galaxy.broker.waiting("de01") == 1
        galaxy.broker.process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(LinkError, match="no answer in 3 s"):
                await client.send(report())
        finally:
            galaxy.broker.process.send_signal(signal.SIGCONT)

    asyncio.run(send_through_faults())


def test_tls_and_passwords_are_checked(galaxy):
    url = galaxy.broker.url("it02", galaxy.broker.tls_port)
    trusting = {
        "amqp_connect_ssl_ca_certs": str(galaxy.broker.ca_file),
        "amqp_connect_ssl_cert_reqs": "cert_required",
    }
    other_host = {**trusting, "amqp_connect_ssl_server_hostname": "other.example.org"}
    for cause, options in {
        "CERTIFICATE_VERIFY_FAILED": {"url": f"{url}?ssl=1"},
        "Hostname mismatch": {"url": url, **other_host},
        "ACCESS_REFUSED": {"url": url.replace("%2F", ""), **trusting},
    }.items():
        refused = galaxy.report_once("it02", **options)
        assert (refused.returncode, cause in refused.stderr) == (1, True), refused.stderr
        assert "s3cret" not in refused.stderr

    flags = galaxy.flags("it02", f"{url}?ssl=1", **trusting)
    results = {each["check"]: each["result"] for each in glideway_json("doctor", *flags)}
    assert results["broker"] == "ok"
    assert glideway("client", "--once", *flags).stderr == ""
    assert galaxy.broker.waiting("it02") == 4


def test_two_managers_on_one_virtual_host_are_two_sites(galaxy, start_server):
    url = galaxy.broker.url("it02")
    runners = {f"pulsar_{name}": {"amqp_url": url, "manager": name} for name in ("cpu", "gpu")}
    places = {f"rome_{name}": {"runner": f"pulsar_{name}"} for name in ("cpu", "gpu")}
    content = {"runners": runners, "execution": {"environments": places}}
    (galaxy.folder / "job_conf.yml").write_text(yaml.safe_dump(content))
    (config := galaxy.folder / "server.toml").write_text('galaxy_job_conf = "job_conf.yml"')
    server = start_server("--no-auth", "--config", config)

    assert galaxy.report_once("it02", managers={"gpu": {}}).returncode == 0
    assert eventually(lambda: ranked(server), timeout=60) == {"rome_gpu"}

    flags = galaxy.flags("it02", scheduler="gridengine", managers={"cpu": {}, "gpu": {}})
    (site := galaxy.folder / "site.toml").write_text('pulsar_manager = "cpu"')
    glideway("client", "--once", "--config", site, *flags[:-1], galaxy.folder / "second")
    eventually(lambda: ranked(server) == {"rome_cpu", "rome_gpu"}, timeout=60)
    schedulers = [server.site(name)["scheduler"] for name in ("it02-cpu", "it02-gpu")]
    assert schedulers == ["gridengine", "slurm"]
