"""Signing in to the pages, in real Chromium."""

import threading
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from glideway.server.auth import tokens
from glideway.server.storage.store import Store
from tests.system.browser import hurry


def reader_token(server):
    with closing(Store(server.state_dir)) as store:
        return tokens.add(store, "me", "reader")


def revoke(server):
    with closing(Store(server.state_dir)) as store:
        tokens.revoke(store, "me")


def sign_in(page, token):
    expect(page.get_by_label("Token")).to_be_focused()
    page.keyboard.insert_text(token)
    with page.expect_navigation():
        page.keyboard.press("Enter")


@pytest.fixture
def proxy():
    """Serves each server in `proxy.ports` below a path of its own."""

    class Forward(BaseHTTPRequestHandler):
        def forward(self):
            _, name, path = self.path.split("/", 2)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with closing(HTTPConnection("127.0.0.1", self.server.ports[name])) as upstream:
                upstream.request(self.command, f"/{path}", body, dict(self.headers))
                reply = upstream.getresponse()
                self.send_response_only(reply.status)
                for header in reply.getheaders():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(reply.read())

        do_GET = do_POST = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Forward) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def test_the_link_outlasts_a_wrong_token_and_a_revoked_one(serve, page):
    server = serve(ages=[0])
    link = server.pages + "site?name=sample-oak&span=day#queue"
    page.goto(link)
    expect(page.get_by_role("alert")).to_have_count(0)
    sign_in(page, "gw_wrong")
    expect(page.get_by_role("alert")).to_contain_text("does not know that token")
    sign_in(page, reader_token(server))
    expect(page).to_have_url(link)
    expect(page.locator("h1")).to_have_text("sample-oak")
    assert "gw_" not in page.evaluate("document.cookie")

    revoke(server)
    hurry(page)
    expect(page.get_by_role("alert")).to_contain_text("has been revoked")
    sign_in(page, reader_token(server))
    expect(page).to_have_url(link)
    page.get_by_role("button", name="Sign out").click()
    expect(page.locator("h1")).to_have_text("Sign in")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_two_servers_keep_their_cookies_apart_by_port_and_by_path(serve, page, proxy):
    servers = {name: serve(ages=[0]) for name in "ab"}
    proxy.ports = {name: server.port for name, server in servers.items()}
    secrets = list(map(reader_token, servers.values()))
    by_path = [f"http://127.0.0.1:{proxy.server_port}/{name}/" for name in servers]
    for homes in (by_path, [server.pages for server in servers.values()]):
        for home, secret in zip(homes, secrets, strict=True):
            page.goto(home + "rank?cpus=2")
            expect(page.get_by_role("alert")).to_have_count(0)
            sign_in(page, secret)
            expect(page).to_have_url(home + "rank?cpus=2")
        page.get_by_role("button", name="Sign out").click()
        expect(page.locator("h1")).to_have_text("Sign in")
        assert page.goto(homes[0]).ok
        if homes is by_path:
            assert [cookie["path"] for cookie in page.context.cookies()] == ["/a"]
            assert page.goto(homes[0] + "no/such/page").status == 404
            page.get_by_role("link", name="Back to the sites").click()
            expect(page).to_have_url(homes[0])


def test_a_visitor_of_public_pages_signs_in_by_touch_and_is_told_of_a_revocation(
    serve, phone, tmp_path
):
    (config := tmp_path / "server.toml").write_text("public_pages = true")
    server = serve("--config", config, ages=[120, 0])
    phone.goto(server.pages + "site?name=sample-birch")
    phone.get_by_role("link", name="Sign in", exact=True).first.tap()
    phone.get_by_label("Token").fill(reader_token(server))
    phone.get_by_role("button", name="Sign in").tap()
    expect(phone.get_by_text("The end of its log")).to_be_visible()
    revoke(server)
    hurry(phone)
    expect(phone.locator("#notices")).to_contain_text("has been revoked")
    expect(phone.get_by_text("The end of its log")).to_have_count(0)
