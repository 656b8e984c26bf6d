"""The HTTP client, against a small server on loopback."""

import asyncio
import socket
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme

from glideway.common.errors import ConfigError
from glideway.common.http import HttpClient, HttpError, HttpReply, environment_proxy, tls_context

CLIENT = HttpClient(timeout=20, max_reply_bytes=10)


class Handler(BaseHTTPRequestHandler):
    """Answers with the status that ends the path."""

    def do_GET(self):
        self.server.paths.append(self.path)
        if self.path == "/echo":
            self.wfile.write(self.headers["Authorization"].encode() + b"\r\n")
            return
        self.send_response(int(self.path[-3:]))
        self.send_header("Location", "/200")
        self.send_header("Content-Type", "Application/JSON; charset=utf-8")
        self.end_headers()
        self.wfile.write(b"0123456789 and more")


@pytest.fixture
def serve():
    servers = []

    def start(tls=None):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.paths = []
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        return f"http{'s' * bool(tls)}://127.0.0.1:{server.server_port}", server.paths

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.mark.parametrize("status", [200, 302, 307, 401, 503])
def test_any_status_is_returned_with_a_bounded_body_and_no_redirect(serve, status):
    url, paths = serve()
    reply = CLIENT.request("GET", f"{url}/{status}")
    assert reply == HttpReply(status, "application/json", b"0123456789")
    assert paths == [f"/{status}"]


def test_a_proxy_is_used_only_where_asked_for(serve, monkeypatch):
    (url, direct), (proxy, proxied) = serve(), serve()
    monkeypatch.setenv("http_proxy", proxy)
    CLIENT.request("GET", f"{url}/200")
    client = HttpClient(timeout=20, max_reply_bytes=10, proxy=environment_proxy(url))
    client.request("GET", f"{url}/201")
    assert (direct, proxied) == (["/200"], [f"{url}/201"])
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert environment_proxy(url) is None


def test_a_certificate_is_trusted_only_with_its_ca(serve, tmp_path):
    ca, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    ca.issue_cert("127.0.0.1").configure_cert(context)
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    url, _ = serve(context)
    with pytest.raises(HttpError, match="certificate verify failed") as caught:
        CLIENT.request("GET", f"{url}/200")
    assert caught.value.untrusted
    client = HttpClient(timeout=20, max_reply_bytes=10, tls=tls_context(tmp_path / "ca.pem"))
    assert client.request("GET", f"{url}/200").status == 200
    with pytest.raises(ConfigError, match=r"`ca_file` .*absent\.pem .*PEM"):
        tls_context(tmp_path / "absent.pem")


def test_a_refusal_and_a_silence_are_told_apart():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(HttpError, match="refused") as caught:
            CLIENT.request("GET", url)
        assert caught.value.refused
        listener.listen()
        with pytest.raises(HttpError, match="timed out") as caught:
            asyncio.run(HttpClient(timeout=0.05, max_reply_bytes=10).request_async("GET", url))
        assert not caught.value.refused


@pytest.mark.parametrize(
    ("path", "token", "proxy"),
    [
        ("/200", "hush\nhush", None),
        ("/echo", "hush", None),
        ("/a b?p=hush", "", None),
        ("/200", "", "http:/me:hush@127.0.0.1"),
    ],
)
def test_an_error_quotes_no_secret(serve, path, token, proxy):
    url, _ = serve()
    client = HttpClient(timeout=20, max_reply_bytes=10, proxy=proxy)
    with pytest.raises(HttpError) as caught:
        client.request("GET", url + path, headers={"Authorization": token})
    assert "hush" not in str(caught.value)
