"""The pages of demand and usage, and a site's kinds, in real Chromium."""

import re
import time
from contextlib import closing

import pytest
from playwright.sync_api import expect

from glideway.server.dashboard.charts import PERIODS
from glideway.server.history import demand as history
from glideway.server.storage.store import Store
from glideway.server.storage.tables.demand_history import Levels
from tests.builders import report
from tests.support import glideway
from tests.system.browser import PageServer, sample
from tests.system.htcondor import USER, condor, pool  # noqa: F401
from tests.system.loop import loop as loop
from tests.system.slurm import slurm_queue  # noqa: F401
from tests.test_glideins import Site

SITES = {name: sample["SITES"][name] for name in ("sample-alder", "sample-cedar")}


def readers_token(server):
    role = ("--role", "reader", "--state-dir", server.state_dir)
    return glideway("token", "add", "operator", *role).stdout.strip()


@pytest.fixture
def server(tmp_path, daemons):
    """Has public pages, and a demand, usage and budgets."""
    (config := tmp_path / "server.toml").write_text("public_pages = true")
    server = PageServer(tmp_path / "server", "--config", config)
    sample["fill"](server.state_dir, SITES, [60, 0], pool=True)
    daemons.append(server.start())
    return server


def link(page, name):
    return page.get_by_role("link", name=name, exact=True)


def test_usage_by_mouse_and_keyboard(server, page):
    page.goto(server.pages)
    link(page, "Usage").click()
    rows = page.locator(".hours tbody th")
    expect(rows).to_have_text(["sample-alder", "sample-cedar", "Total"])
    link(page, "Group").click()
    page.locator("main").get_by_role("link", name="Sign in", exact=True).click()
    page.get_by_label("Token").fill(readers_token(server))
    page.keyboard.press("Enter")
    expect(rows.first).to_have_text("astro")

    link(page, "Day").press("Enter")
    expect(link(page, "Day")).to_have_attribute("aria-current", "true")
    page.get_by_label("From").fill("last week")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("From: 'last week' is not a time")
    link(page, "7 days").click()
    expect(page.get_by_label("From")).to_have_value("-7d")
    with page.expect_download() as download:
        page.locator("#hours").get_by_role("link", name="CSV").click()
    days = [line.split(",")[0] for line in download.value.path().read_text().splitlines()]
    expect(rows).to_have_text([*days[:0:-1], "Total"])

    budget = page.locator(".budget").first
    budget.get_by_role("slider").press("End")
    spent = budget.locator(".figures dd").first.inner_text()
    expect(budget.locator(".legend .value").first).to_have_text(spent)


def test_on_a_phone(server, phone):
    def fits():
        return phone.evaluate("document.documentElement.scrollWidth") <= 360

    phone.goto(server.pages)
    link(phone, "Demand").tap()
    expect(phone.get_by_text("This demand was set by hand")).to_be_visible()
    assert fits()
    link(phone, "Usage").tap()
    phone.locator(".hours").get_by_role("link", name="sample-cedar").tap()
    expect(phone.get_by_role("heading", name="Hours by month")).to_be_visible()
    expect(phone.locator(".budget")).to_have_count(2)
    assert fits()
    plot = phone.locator(".budget .plot").first
    plot.tap(position={"x": 90, "y": 60})
    expect(plot).to_have_attribute("aria-valuetext", re.compile(r"Spent [\d,.]+, Even pace \d"))
    phone.locator("h1").get_by_role("link").tap()
    expect(phone.locator(".kinds tbody th")).to_have_text(["main", "gpu"])
    assert fits()


def test_a_sites_kinds_show_their_attributes_and_jobs_only_after_signing_in(server, page):
    page.goto(server.pages + "site?name=sample-cedar")
    gpu, watched = page.locator(".kinds tbody tr").last, link(page, "4711")
    expect(gpu).to_contain_text(re.compile(r"1 to 4 GPUs.*max_idle allows \d+ more", re.DOTALL))
    expect(gpu.locator("code")).to_have_count(0)
    expect(watched).to_have_count(0)
    link(page, "Sign in").press("Enter")
    page.get_by_label("Token").fill(readers_token(server))
    page.keyboard.press("Enter")
    expect(watched).to_be_visible()
    expect(gpu).to_contain_text("START: (TARGET.RequestGPUs")
    gpu.locator("summary").press("Enter")
    expect(gpu.locator("details code").first).to_be_visible()


def test_idle_jobs_take_the_green_away_while_no_site_runs_glideins(serve, page, tmp_path):
    server = serve("--no-auth", sites={"oak": ("slurm", 10, 0, "")}, ages=[0])
    server.send("oak", report())
    page.goto(server.pages)
    expect(page.locator("h1")).to_have_text("The site is well")
    Site(tmp_path, server.url).set_demand(3)
    expect(page.locator("h1")).to_contain_text("jobs are idle and no site offers glideins")
    expect(page).to_have_title("No glideins · Glideway")
    link(page, "oak").click()
    expect(page.locator("main")).to_contain_text("This site runs no glideins")


def test_a_real_job_that_fits_nowhere_and_an_expired_pool_token(loop, page, phone):
    loop.write("nothing.json", "[]")  # so the site can serve jobs, but starts no glideins
    loop.add_site("cedar", "local", {"main": ""}, 'demand_file = "nothing.json"')
    loop.start_client("cedar")
    loop.submit("request_memory = 500", count=5)
    huge = loop.submit("request_memory = 1TB", 'requirements = OpSysName == "Debian"', count=2)
    signed_in = {"Authorization": f"Bearer {readers_token(loop.server)}"}
    page.set_extra_http_headers(signed_in)
    page.goto(f"http://127.0.0.1:{loop.server.port}/")
    expect(page.get_by_text("no site's glideins can run 2 idle jobs")).to_be_visible(timeout=90_000)
    expect(page.locator("h1 .mark")).not_to_have_class(re.compile("good"))
    page.locator(".tiles .card", has_text="Pool demand").click()
    first, obstacles, second = (page.locator(".classes tbody tr").nth(n) for n in range(3))
    expect(first.locator("code")).to_have_text(['OpSysName == "Debian"'])
    expect(obstacles).to_contain_text("cedar/main: the job needs 1048576 MB of memory")
    expect(second).to_contain_text(re.compile("500 MB.*cedar", re.DOTALL))

    box, answer = page.get_by_label("Why is this job idle?"), page.locator("#why")
    first.get_by_role("link", name=f"Why is {huge}.0 idle?").click()
    expect(answer).to_contain_text("no site is known to be able to run it")
    expect(answer).to_contain_text("the kind has at most 16384 MB of memory (max_memory)")

    phone.set_extra_http_headers(signed_in)
    phone.goto(f"http://127.0.0.1:{loop.server.port}/demand")
    phone.get_by_label("Why is this job idle?").fill(huge)
    phone.get_by_role("button", name="Explain").tap()
    expect(phone.locator("#why")).to_contain_text("at most 16384 MB")

    box.fill("99999")
    with page.expect_response(lambda reply: "x-refresh" in reply.request.headers) as refresh:
        identity = ("-identity", f"{USER}@testbed", "-authz", "ADVERTISE_STARTD")
        loop.write("pool.token", condor("condor_token_create", *identity, "-lifetime", "1"))
    assert "known to be able" not in refresh.value.text()  # the pool was not asked again
    expect(obstacles).to_contain_text("pool.token expired at", timeout=90_000)
    expect(answer).to_contain_text("at most 16384 MB")
    expect(box).to_have_value("99999")
    box.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("job 99999 is not in any queue")
    box.fill(huge)
    box.press("Enter")
    expect(answer).to_contain_text("pool.token expired at")
    link(page, "Sites").click()
    expect(page.locator("h1 .mark")).to_have_class(re.compile("bad"))


@pytest.mark.parametrize("span", PERIODS)
def test_the_chart_of_demand_reads_as_stored_by_mouse_touch_and_keyboard(
    tmp_path, daemons, page, phone, span
):
    server, at = PageServer(tmp_path / "server", "--no-auth"), time.time() - PERIODS[span] / 2
    with closing(Store(server.state_dir)) as store:
        history.add(store, at, Levels(5000, 7, 1234, 0))
        history.add(store, at, Levels(3, 3, 3, 0))
    daemons.append(server.start())  # it has no demand, so it adds no sample
    stored = ["5,000", "7", "1,234", "0"]
    for screen, point in (page, page.mouse.move), (phone, phone.touchscreen.tap):
        screen.goto(f"{server.pages}demand?span={span}")
        values, dot = screen.locator(".legend .value"), screen.locator(".series circle").first
        screen.get_by_role("slider").press("End")
        expect(values).to_have_text(stored)
        screen.keyboard.press("Escape")
        expect(values).to_have_text([""] * 4)
        box = dot.bounding_box()
        point(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        expect(values).to_have_text(stored)


def test_the_tile_leads_to_the_demand_by_mouse_touch_and_keyboard(server, page, phone):
    for screen, use in (
        (page, lambda tile: tile.click()),
        (page, lambda tile: tile.get_by_role("link").press("Enter")),
        (phone, lambda tile: tile.tap()),
    ):
        screen.goto(server.pages)
        use(screen.locator(".tiles .card", has_text="Pool demand"))
        expect(screen).to_have_title("Demand · Glideway")
