"""The refresh of the pages in real Chromium: what it keeps, and what it says of an outage."""

import re
import time

import pytest
from playwright.sync_api import expect

from glideway.common.messages.glideins import Decision, Failure, Shape
from glideway.common.messages.problems import Problem
from glideway.server.dashboard.routes import PAGES
from tests.builders import report
from tests.client.glideins.test_pool_token import token
from tests.support import eventually, free_port, glideway
from tests.system.browser import hurry
from tests.test_glideins import Site

WELL = dict.fromkeys(("alder", "oak"), ("slurm", 10, 0, ""))
BROKEN = [Problem("refused", "the scheduler refused")]
GREEN = "rgb(21, 128, 61)"


@pytest.fixture
def server(serve):
    return serve("--no-auth", sites=WELL, ages=[0])


def mark(page):
    return page.locator("h1 .mark")


def stop_clock(page):
    """Only `hurry` and the test's own steps of the clock then bring a refresh."""
    page.clock.install(time=time.time())
    page.clock.pause_at(time.time() + 3600)


def test_a_selected_word_stops_no_refresh_and_hides_no_outage(server, page):
    page.set_viewport_size({"width": 1024, "height": 300})
    page.goto(server.pages)
    expect(mark(page)).to_have_css("background-color", GREEN)
    page.get_by_text("Jobs running").dblclick(position={"x": 10, "y": 8})
    server.send("oak", report(4321))
    expect(page.get_by_role("row", name="oak")).to_contain_text("4,321")
    assert page.evaluate("String(getSelection())").strip() == "Jobs"

    server.kill()
    page.mouse.wheel(0, 2000)
    hurry(page)
    expect(page.get_by_role("status")).to_contain_text("The server does not answer")
    expect(page.locator("header")).not_to_be_in_viewport()
    expect(page.get_by_role("status")).to_be_in_viewport(ratio=1)
    expect(page).to_have_title("No answer · Glideway")
    expect(mark(page)).to_be_hidden()

    server.start()
    hurry(page)
    expect(page).to_have_title("All well · Glideway")
    expect(page.locator("#outage")).to_be_hidden()
    expect(mark(page)).to_be_visible()


def test_a_hidden_tabs_title_stays_true(server, page):
    stop_clock(page)
    page.add_init_script("Object.defineProperty(document, 'hidden', {value: true})")
    page.goto(server.pages)
    server.send("oak", report(problems=BROKEN))
    page.clock.run_for(15_000)
    expect(page).to_have_title("1 in trouble · Glideway")
    server.kill()
    page.clock.run_for(15_000)
    expect(page).to_have_title("No answer · Glideway")


def test_an_error_is_told_as_what_it_is(server, page):
    page.goto(server.pages + "site?name=oak")
    notice = page.get_by_role("status")
    stand_ins = {  # a server that waits for its database, a proxy, and a proxy's own sign-in
        "not active: another server is active": (503, "Glideway: another server is active.\n"),
        "for the server, with 502": (502, "<h1>Bad Gateway</h1>"),
        "for the server, with 200": (200, "<h1>Who are you?</h1>"),
    }
    for told, (status, body) in stand_ins.items():
        page.route("**/site?*", lambda r, _, s=status, b=body: r.fulfill(status=s, body=b))
        hurry(page)
        expect(notice).to_contain_text(told)
    page.unroute_all(behavior="wait")
    glideway("forget", "oak", "--server", server.url)
    hurry(page)
    expect(notice).to_contain_text("No site is named oak.")
    expect(page).to_have_title("Not found · Glideway")


def test_too_many_requests_are_told_as_such(serve, page, tmp_path):
    (config := tmp_path / "server.toml").write_text("max_calls_per_second = 0.1")
    page.goto(serve("--no-auth", "--config", config, sites=WELL, ages=[0]).pages)
    eventually(lambda: hurry(page) or page.title() == "Too many requests · Glideway", timeout=60)
    expect(page.get_by_role("status")).to_contain_text("Too many requests")


def test_a_server_that_hangs_is_an_outage_on_every_page(server, page):
    stop_clock(page)
    held = []
    page.route(
        "**/*", lambda r: held.append(r) if r.request.resource_type == "fetch" else r.fallback()
    )
    for path in PAGES.keys() - {"/job"}:
        page.goto(f"{server.pages}{path[1:]}?name=oak")
        hurry(page)
        page.clock.run_for(10_000)
        expect(page.get_by_role("status"), path).to_contain_text("does not answer")


def test_nothing_moves_under_a_pressed_mouse(server, page):
    stop_clock(page)
    page.goto(server.pages)
    page.get_by_role("link", name="alder").hover()
    page.mouse.down()
    server.send("oak", report(problems=BROKEN))  # which takes the first row
    hurry(page)
    expect(page).to_have_title("1 in trouble · Glideway")
    page.clock.run_for(5000)
    page.mouse.up()
    expect(page.locator("h1")).to_have_text("alder")


def test_nothing_moves_under_a_finger_until_it_has_rested_long(server, phone):
    stop_clock(phone)
    phone.goto(server.pages)
    link = phone.get_by_role("link", name="alder")
    box = link.bounding_box()
    touch = {"type": "touchStart", "touchPoints": [{"x": box["x"] + 5, "y": box["y"] + 5}]}
    phone.evaluate("addEventListener('pointerdown', () => (window.touched = true))")
    phone.context.new_cdp_session(phone).send("Input.dispatchTouchEvent", touch)
    eventually(lambda: phone.evaluate("window.touched"))
    server.send("oak", report(problems=BROKEN))
    hurry(phone)
    expect(phone).to_have_title("1 in trouble · Glideway")
    assert link.bounding_box() == box
    phone.clock.run_for(10_500)
    expect(phone.locator("h1")).to_have_text("1 of 2 sites needs attention")


def test_focus_typed_text_and_open_logs_outlast_a_refresh(server, page):
    page.goto(server.pages)
    page.get_by_label("Find a site").fill("half a wo")
    page.get_by_role("link", name="oak").focus()
    server.send("oak", report(problems=BROKEN))
    hurry(page)
    expect(page.locator("tbody tr").first).to_contain_text("oak")
    expect(page.locator("tbody tr")).to_have_count(2)
    expect(page.get_by_label("Find a site")).to_have_value("half a wo")

    def fail(log):
        failed = report(decisions=[Decision("main", None, "demand")])
        failed.failures = [Failure(failed.time, "main", Shape(), "died early", 1, log)]
        server.send("oak", failed)

    fail("the first log")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("oak")
    page.locator("summary", has_text="its log").press("Enter")
    fail("the second log")
    hurry(page)
    expect(page.get_by_text("the second log")).to_be_hidden()
    expect(page.locator("summary", has_text="its log")).to_have_count(2)
    expect(page.get_by_text("the first log")).to_be_visible()
    expect(page.locator("details[open] summary")).to_be_focused()


def test_a_patched_part_equals_its_fresh_copy(server, page):
    page.goto(server.pages + "nowhere")
    unequal = page.evaluate("""async () => {
        const { patch } = await import("./static/patch.js");
        let seed = 1;
        const below = (limit) => (seed = (seed * 48271) % 2147483647) % limit;
        function tree(depth, node = document.createElement(["a", "p", "li"][below(3)])) {
            for (const name of ["class", "href"]) if (below(2)) node.setAttribute(name, below(3));
            for (let left = depth && below(5); left; left--) {
                node.append(below(3) ? tree(depth - 1) : below(40).toString(2));
            }
            return node;
        }
        const old = document.body.appendChild(document.createElement("div"));
        for (let round = 0; round < 500; round++) {
            const fresh = tree(3, document.createElement("div"));
            const links = old.querySelectorAll("a[href]");
            const focused = links[below(links.length + 1)];
            focused?.focus();
            patch(old, fresh.cloneNode(true));
            if (!old.isEqualNode(fresh)) return fresh.outerHTML;
            if (focused?.isConnected && focused !== document.activeElement) return "focus lost";
        }
    }""")
    assert unequal is None


def test_a_real_clients_troubles_take_the_green_away(serve, page, tmp_path):
    server = serve("--no-auth", sites={"cedar": WELL["oak"]}, ages=[0])
    site = Site(tmp_path, server.url)

    def run_client(headline, cause=None):
        site.config.write_text(site.config.read_text().replace("interval = 0.5", "interval = 600"))
        glideway("client", *site.flags, "--once", check=False)
        hurry(page)
        expect(page.locator("tbody")).to_contain_text(cause or "local")
        expect(page.locator("h1")).to_have_text(headline)
        colour = mark(page).evaluate("mark => getComputedStyle(mark).backgroundColor")
        assert (colour == GREEN) == (cause is None)

    site.set_demand(0)
    page.goto(server.pages)
    run_client("The site is well")
    (tmp_path / "start.sh").unlink()
    run_client("1 of 1 site needs attention", "cannot read the file")
    (tmp_path / "pool.token").write_text(token(exp=1))
    (tmp_path / "pool.token").chmod(0o600)
    site.write(glideins='collector = "127.0.0.1"\npool_token_file = "pool.token"')
    site.config.write_text(site.config.read_text().replace('start_script = "start.sh"', ""))
    run_client("1 of 1 site needs attention", "expired")
    site.write()
    glideway("stop", *site.flags)
    run_client("1 of 1 site is paused on purpose", "stopped by")


def test_carbon_and_the_collector_down_are_never_green(serve, page, tmp_path):
    nobody = f"127.0.0.1:{free_port()}"
    (config := tmp_path / "server.toml").write_text(f'carbon = "{nobody}"\ncollector = "{nobody}"')
    server = serve("--no-auth", "--config", config, sites=WELL, ages=[0])
    page.goto(server.pages)
    assert page.locator("h1").text_content() == "The server or the pool needs attention"
    expect(page.locator("#summary")).to_contain_text(
        re.compile("sink graphite: .*no glideins start", re.S)
    )
    server.stop()  # which also ends its query of the collector
