"""A real RabbitMQ on loopback, with a virtual host and a user for each site."""

import json

import kombu
import pytest
import trustme

from tests.support import free_port
from tests.system.graphite import Service

SITES = ("de01", "it02", "be03")
PASSWORD, QUOTED_PASSWORD = "s3cret/p@ss", "s3cret%2Fp%40ss"
SETTINGS = """
listeners.tcp.1 = 127.0.0.1:{port}
listeners.ssl.1 = 127.0.0.1:{tls_port}
ssl_options.cacertfile = {folder}/ca.pem
ssl_options.certfile = {folder}/broker.pem
ssl_options.keyfile = {folder}/broker.pem
ssl_options.verify = verify_peer
ssl_options.fail_if_no_peer_cert = false
distribution.listener.interface = 127.0.0.1
definitions.import_backend = local_filesystem
definitions.local.path = {folder}/definitions.json
vm_memory_high_watermark.relative = 0.9
"""


class RabbitMQ(Service):
    def __init__(self, folder):
        port, self.tls_port, epmd_port = free_port(), free_port(), free_port()
        self.ca_file = folder / "ca.pem"
        _write_certificates(folder)
        _write_definitions(folder / "definitions.json")
        settings = SETTINGS.format(port=port, tls_port=self.tls_port, folder=folder)
        (folder / "rabbitmq.conf").write_text(settings)
        epmd = ["epmd", "-address", "127.0.0.1", "-port", epmd_port]
        self.epmd = Service(folder / "epmd.log", epmd_port, epmd)
        super().__init__(
            folder / "rabbitmq.log",
            port,
            ["/usr/lib/rabbitmq/bin/rabbitmq-server"],
            HOME=str(folder),
            LANG="C.UTF-8",
            ERL_EPMD_PORT=str(epmd_port),
            RUNNING_UNDER_SYSTEMD="true",  # the script becomes the broker, so signals reach it
            RABBITMQ_DIST_PORT=str(free_port()),
            RABBITMQ_CONFIG_FILE=str(folder / "rabbitmq.conf"),
            RABBITMQ_MNESIA_BASE=str(folder / "data"),
            RABBITMQ_ENABLED_PLUGINS_FILE=str(folder / "plugins"),
            RABBITMQ_LOG_BASE=str(folder),
            RABBITMQ_LOGS="-",
        )

    def url(self, site, port=None):
        return f"pyamqp://{site}:{QUOTED_PASSWORD}@127.0.0.1:{port or self.port}//pulsar/{site}"

    def publish(self, site, body):
        """With the declarations of Galaxy's producer script: kombu's defaults."""
        with kombu.Connection(self.url(site), transport_options={"confirm_publish": True}) as link:
            queue = _queue(site)
            link.Producer().publish(
                body, exchange=queue.exchange, routing_key=queue.routing_key, declare=[queue]
            )

    def waiting(self, site):
        with kombu.Connection(self.url(site)) as link:
            return _queue(site)(link.channel()).queue_declare().message_count

    def delete_queue(self, site):
        with kombu.Connection(self.url(site)) as link:
            _queue(site)(link.channel()).delete()


def _queue(site):
    exchange = kombu.Exchange(f"{site}-condor-exchange", type="direct")
    return kombu.Queue(f"{site}-condor-stats", exchange, routing_key=f"{site}-condor")


def _write_certificates(folder):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    issued = authority.issue_cert("broker.example.org")
    issued.private_key_and_cert_chain_pem.write_to_path(folder / "broker.pem")


def _write_definitions(file):
    rights = dict.fromkeys(("configure", "read", "write"), ".*")
    definitions = {
        "vhosts": [{"name": f"/pulsar/{site}"} for site in SITES],
        "users": [{"name": site, "password": PASSWORD, "tags": []} for site in SITES],
        "permissions": [{"user": site, "vhost": f"/pulsar/{site}", **rights} for site in SITES],
    }
    file.write_text(json.dumps(definitions))


@pytest.fixture(scope="module")
def running_broker(tmp_path_factory):
    broker = RabbitMQ(tmp_path_factory.mktemp("rabbitmq"))
    try:
        broker.epmd.start()
        broker.start()
        yield broker
    finally:
        broker.kill()
        broker.epmd.kill()


@pytest.fixture
def rabbitmq(running_broker):
    """It has no queues yet."""
    if running_broker.process.poll() is not None:
        running_broker.start()
    for site in SITES:
        running_broker.delete_queue(site)
    return running_broker
