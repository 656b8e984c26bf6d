"""The probe against a stand-in for ARC that breaks connections, as a real one does by chance."""

import ssl
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import trustme

from glideway.client.schedulers.htcondor.gateways.arc_probe import ask_arc
from glideway.client.schedulers.htcondor.messages import ProbeRequest
from glideway.common.errors import SchedulerError

STRAY_ALERT = b"\x15\x03\x03\x00\x1a" + bytes(26)  # the encrypted close of another connection


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()


class Arc(HTTPServer):
    """Answers each ClientHello whose number is in `faults` with those bytes, and hangs up."""

    def __init__(self, ca):
        super().__init__(("127.0.0.1", 0), Handler)
        self.tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        ca.issue_cert("127.0.0.1").configure_cert(self.tls)
        self.faults, self.connections = {}, 0

    def finish_request(self, request, client_address):
        self.connections += 1
        if self.connections in self.faults:
            request.recv(65536)
            request.sendall(self.faults[self.connections])
            return
        with self.tls.wrap_socket(request, server_side=True) as secure:
            super().finish_request(secure, client_address)

    def probe(self):
        return ask_arc(ProbeRequest(f"arc 127.0.0.1:{self.server_port}", "", 20, "main", 60))


@pytest.fixture
def arc(tmp_path, monkeypatch):
    (ca := trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Arc(ca) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("fault", [STRAY_ALERT, b""], ids=["alert", "silence"])
def test_each_request_outlives_one_broken_connection(arc, fault):
    arc.faults = {1: fault, 3: fault}
    assert arc.probe().refusal is None
    assert arc.connections == 4


def test_a_second_broken_connection_is_reported(arc):
    arc.faults = {1: STRAY_ALERT, 2: STRAY_ALERT}
    with pytest.raises(SchedulerError, match=r"cannot be reached.*alert"):
        arc.probe()


def test_an_untrusted_certificate_gets_no_second_try(arc, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(SchedulerError, match="verify failed"):
        arc.probe()
    assert arc.connections == 1
