from urllib.parse import urlencode

import pytest

from glideway.common.messages.glideins import Decision, Failure, Shape
from glideway.server.auth import tokens
from glideway.server.dashboard.overview import page as overview
from tests.builders import report, request

pytestmark = pytest.mark.gen_test(timeout=60)


@pytest.mark.parametrize(
    "path", ["", "site?name=cedar", "rank", "job?site=cedar", "demand", "usage?csv=hours"]
)
async def test_pages_need_a_readers_token(fetch, peer, path):
    for headers in ({}, peer("cedar").headers, {"Cookie": "glideway_token=gw_wrong"}):
        reply = await fetch(path, **headers)
        assert (reply.code, b"<h1>Sign in" in reply.body) == (401, True)
        assert b"cedar" not in reply.body.replace(path.encode(), b"")  # which is the way back


async def test_the_cookie_opens_pages_only_and_ends_with_its_token(fetch, peer, store):
    form = f"token={peer('operator', 'admin').secret}"
    assert (await fetch("sign-in", form, Origin="https://other.example.org")).code == 403
    cookie = (await fetch("sign-in", form)).headers["Set-Cookie"]
    assert "HttpOnly" in cookie
    headers = {"Cookie": cookie.partition(";")[0]}
    assert (await fetch("", **headers)).code == 200
    assert (await peer(**headers).post(request("status"))).code == 401
    tokens.revoke(store, "operator")
    assert (await fetch("", **headers)).code == 401


@pytest.mark.parametrize("server_settings", [{"public_pages": True}], indirect=True)
async def test_the_public_sees_pages_but_no_logs_and_no_methods(fetch, peer):
    failed = report(decisions=[Decision("main", None, "demand")])
    failed.failures = [Failure(failed.time, "main", Shape(), "died early", 1, "/home/alice")]
    await peer("cedar").ask(request("report", {"site": "cedar", "report": failed}))
    public = (await fetch("site?name=cedar")).body
    assert (b"died early" in public, b"alice" in public) == (True, False)
    assert b"alice" in (await fetch("site?name=cedar", **peer("r", "reader").headers)).body
    assert (await peer().post(request("status"))).code == 401


@pytest.mark.parametrize(
    ("path", "code"),
    [
        ("site?name=nobody", 404),
        ("site?name=silent&partition=none", 404),
        ("site?name=silent", 200),
        ("site?name=silent&span=decade", 400),
        ("site?name=%ff", 400),
        ("sign-in?next=%ff", 200),
        ("job?id=1", 404),
        ("?page=-1&find=%00", 200),
        ("rank?cpus=many&memory=1e999&walltime=999999999999d", 200),
        ("static/..%2fbase.py", 404),
    ],
)
async def test_odd_addresses_get_an_answer(fetch, peer, path, code):
    peer("silent")
    assert (await fetch(path, **peer("r", "reader").headers)).code == code


async def test_viewers_share_a_summary_that_was_slow_to_make(fetch, peer, monkeypatch):
    monkeypatch.setattr(overview, "_REUSE_ABOVE_SECONDS", 0)
    monkeypatch.setattr(overview, "_REUSE_FACTOR", 10**9)
    reader = peer("operator", "reader").headers
    assert (await fetch("", **reader)).code == 200
    await peer("cedar").ask(request("report", {"site": "cedar", "report": report()}))
    assert b"cedar" not in (await fetch("", **reader)).body
    assert b"cedar" in (await fetch("site?name=cedar", **reader)).body
    assert (await fetch("")).code == 401


async def test_csv_is_for_those_who_may_see_the_page(fetch, peer):
    name = 'Zü"rich;x'
    await peer(name).ask(request("report", {"site": name, "report": report(4321)}))
    path, reader = "site?name=Z%C3%BC%22rich%3Bx&csv=queue", peer("r", "reader").headers
    for headers in {}, peer("cedar").headers:
        reply = await fetch(path, **headers)
        assert (reply.code, b"4321" in reply.body) == (401, False)
    reply = await fetch(path, **reader)
    assert reply.body.splitlines()[1].split(b",")[2] == b"4321"
    assert reply.headers["Content-Disposition"] == 'attachment; filename="queue-Z-rich-x-hour.csv"'
    assert (await fetch(path + "s", **reader)).code == 404


@pytest.mark.parametrize(
    ("given", "target"),
    [
        ("site?name=a%26b&span=day", "site?name=a%26b&span=day"),
        (".?find=é\r\nX: y", ".?find=%C3%A9%0D%0AX:%20y"),
        *((other, ".") for other in ("", "//example.org", "https://example.org/", "\\\\a", "../")),
        *((other, ".") for other in ("metrics", "sign-in", "site/../..", "javascript:1", "/site")),
    ],
)
async def test_signing_in_leads_only_to_our_pages(fetch, peer, given, target):
    form = urlencode({"token": peer("operator", "reader").secret, "next": given})
    assert (await fetch("sign-in", form)).headers["Location"] == target


async def test_a_sites_token_is_told_that_it_opens_no_page(fetch, peer):
    assert b"That is a site" in (await fetch("sign-in", f"token={peer('cedar').secret}")).body


async def test_the_first_releases_cookie_works_and_another_servers_is_left_alone(fetch, peer):
    ours, theirs = (f"glideway_token={each}" for each in (peer("r", "reader").secret, "gw_other"))
    assert (await fetch("", Cookie=ours)).code == 200
    assert b"revoked" not in (await fetch("", Cookie=theirs)).body
    for cookie in (ours, theirs):
        cleared = (await fetch("sign-in", "sign_out=", Cookie=cookie)).headers["Set-Cookie"]
        assert ("glideway_token=" in cleared) == (cookie == ours)


async def test_only_a_browser_gets_a_page_for_an_unknown_path(fetch):
    replies = [
        await fetch("rpc"),
        await fetch("rpc", "{}"),
        await fetch("rpc", Upgrade="websocket"),
    ]
    assert [reply.code for reply in replies] == [404] * 3
    assert [b"style.css" in reply.body for reply in replies] == [True, False, False]
    assert (await fetch("health")).body == b'{"role": "active"}'


async def test_the_cookie_works_behind_a_proxy_that_asks_for_a_password(fetch, peer):
    signed_in = await fetch("sign-in", f"token={peer('operator', 'reader').secret}")
    cookie = signed_in.headers["Set-Cookie"].partition(";")[0]
    assert (await fetch("", Authorization="Basic YTpi")).code == 401
    assert (await fetch("", Authorization="Basic YTpi", Cookie=cookie)).code == 200
    assert (await fetch("", Authorization="Bearer gw_wrong", Cookie=cookie)).code == 401
