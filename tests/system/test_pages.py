"""The pages, in real Chromium."""

from playwright.sync_api import expect

from glideway.common.messages.glideins import Decision, Failure, Shape
from tests.builders import report
from tests.support import glideway
from tests.system.browser import HTML

PAGES = ["", "site?name=sample-birch", "rank?cpus=4", "job?site=sample-cedar&cluster=cedar&id=4711"]


def test_trouble_comes_first_and_leads_to_its_cause(serve, page):
    page.goto(serve("--no-auth").pages)
    expect(page.locator("h1")).to_have_text("2 of 7 sites need attention")
    rows = page.locator("tbody tr")
    for number, cause in enumerate(["cannot connect to server", "no report for", "back-off"]):
        expect(rows.nth(number)).to_contain_text(cause)
    page.get_by_role("link", name="sample-birch").click()
    page.get_by_text("The end of its log").first.click()
    with page.expect_response(page.url):
        expect(page.locator("pre").first).to_be_visible()
    expect(page.locator("pre").first).to_contain_text("cvmfs_config probe")
    expect(page.locator("pre").first).to_be_visible()


def test_a_site_whose_name_is_html_updates_live_until_the_server_goes(serve, page):
    server = serve("--no-auth", ages=[0])
    page.goto(server.pages)
    page.get_by_role("link", name="sample-oak").focus()
    hostile = report(4321, partitions=[HTML], notes=[HTML], decisions=[Decision(HTML, None, HTML)])
    hostile.failures = [Failure(hostile.time, HTML, Shape(), HTML, 1, HTML)]
    server.send(HTML, hostile)
    expect(page.get_by_role("row").filter(has_text=HTML)).to_contain_text("4,321")
    expect(page.get_by_role("link", name="sample-oak")).to_be_focused()
    page.get_by_role("link", name=HTML).click()
    expect(page.locator("h1")).to_have_text(HTML)
    expect(page).to_have_title(f"{HTML} · Glideway")
    assert page.locator("main img").count() == 0
    page.get_by_role("link", name="Where would a job go?").click()
    expect(page.get_by_role("link", name=HTML)).to_be_visible()
    server.kill()
    expect(page.get_by_role("status")).to_contain_text("does not answer")


def test_signing_in_and_ranking_by_keyboard(serve, page):
    server = serve(ages=[0])
    token = glideway(
        "token", "add", "me", "--role", "reader", "--state-dir", server.state_dir
    ).stdout
    page.goto(server.pages)
    expect(page.get_by_label("Token")).to_be_focused()
    page.keyboard.type(token)
    expect(page.locator("h1")).to_contain_text("attention")
    assert "gw_" not in page.url + page.evaluate("document.cookie")
    for key in ["Tab"] * 6 + ["Enter"]:
        page.keyboard.press(key)
    page.get_by_label("GPUs").focus()
    page.keyboard.type("1\n")
    expect(page.get_by_role("row").filter(has_text="sample-alder")).to_contain_text("never fit")
    expect(page.locator("tr.chosen")).to_contain_text("CPUs free")
    page.get_by_label("Memory").fill("lots")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("is not a size")
    page.get_by_role("button", name="Sign out").click()
    expect(page.locator("h1")).to_have_text("Sign in")


def test_every_page_fits_a_phone_in_light_and_dark(serve, page):
    server, colours = serve("--no-auth", ages=[120, 60, 0]), set()
    page.set_viewport_size({"width": 360, "height": 700})
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        for path in PAGES:
            assert page.goto(server.pages + path).ok
            assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
        colours.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(colours) == 2


def test_a_thousand_sites(serve, page):
    sites = {f"s{number:04}": ("slurm", 10, 0, "") for number in range(999)}
    page.goto(serve("--no-auth", sites=sites | {"z": ("pbs", 9, 0, "unreadable")}, ages=[0]).pages)
    expect(page.locator("h1")).to_have_text("1 of 1,000 sites needs attention")
    expect(page.locator("tbody tr")).to_have_count(50)
    expect(page.locator("tbody tr").first).to_contain_text("unreadable")
    page.get_by_role("link", name="Next").click()
    expect(page.get_by_text("Page 2 of 20")).to_be_visible()
    page.get_by_label("Find a site").fill("S0777")
    page.keyboard.press("Enter")
    expect(page.locator("tbody tr")).to_have_count(1)
