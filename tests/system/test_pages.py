"""What the pages show, and how they fit the screen, in real Chromium."""

from urllib.parse import quote

from playwright.sync_api import expect

from glideway.client.monitoring.metrics import summarize
from glideway.common.allocation.tags import tag_prefix
from glideway.common.messages.glideins import Decision, Failure, Shape
from glideway.common.messages.problems import Problem
from glideway.server.dashboard.routes import PAGES
from tests.builders import NOW, job, node, report, snapshot
from tests.full_report import full_report
from tests.system.browser import HTML, hurry

LONG = "a_site_with_a_long_name_" + "W" * 60
WIDTHS = (320, 360, 480, 721, 768, 981, 1024, 1201, 1366, 1920)
# What reaches past the screen, or past the edge of the card that holds it.
CUT_OFF = """() => [...document.querySelectorAll("header *, main *:not(svg *, .unseen, option)")]
    .filter((each) => {
        const card = each.parentElement.closest(".card:not(.card *)");
        const edge = card?.getBoundingClientRect().right;
        const { right } = each.getBoundingClientRect();
        return each.checkVisibility() && right > (edge ?? innerWidth) + 1;
    })
    .map((each) => each.outerHTML.slice(0, 80)).slice(0, 3)
    .concat(document.documentElement.scrollWidth > innerWidth ? ["the page"] : [])"""


def reading(*jobs, **fields):
    made = report()
    made.total, made.partitions = summarize(snapshot(*jobs, **fields), arrived=set())
    return made


def cell(row, label):
    return row.locator(f'[data-label="{label}"]')


def test_trouble_comes_first_and_leads_to_its_cause(serve, page):
    page.goto(serve("--no-auth").pages)
    expect(page.locator("h1")).to_have_text("2 of 7 sites need attention")
    rows = page.locator("tbody tr")
    for number, cause in enumerate(["cannot connect to server", "no report for", "back-off"]):
        expect(rows.nth(number)).to_contain_text(cause)
    page.get_by_role("link", name="sample-birch").click()
    page.get_by_text("The end of its log").first.click()
    expect(page.locator("pre").first).to_contain_text("cvmfs_config probe")
    expect(page.locator("pre").first).to_be_visible()


def test_a_site_whose_name_is_html_updates_live(serve, page):
    server = serve("--no-auth", ages=[0])
    page.goto(server.pages)
    page.get_by_role("link", name="sample-oak").focus()
    hostile = report(4321, partitions=[HTML], notes=[HTML], decisions=[Decision(HTML, None, HTML)])
    hostile.failures = [Failure(hostile.time, HTML, Shape(), HTML, 1, HTML)]
    server.send(HTML, hostile)
    hurry(page)
    expect(page.get_by_role("row").filter(has_text=HTML)).to_contain_text("4,321")
    expect(page.get_by_role("link", name="sample-oak")).to_be_focused()
    page.get_by_role("link", name=HTML).click()
    expect(page.locator("h1")).to_have_text(HTML)
    expect(page).to_have_title(f"{HTML} · Glideway")
    assert page.locator("main img").count() == 0
    page.get_by_role("link", name="Where would a job go?").click()
    expect(page.get_by_role("link", name=HTML)).to_be_visible()


def test_search_finds_states_schedulers_and_problems(serve, phone):
    phone.goto(serve("--no-auth", ages=[1500, 0]).pages)
    names = phone.locator("tbody th a")
    phone.get_by_role("link", name="back off").tap()
    expect(names).to_have_text(["sample-birch"])
    found = {
        "Offline": ["hazel"],
        "slurm online": ["alder", "cedar"],
        "qstat": ["elm"],
        "x y z": [],
    }
    for words, sites in found.items():
        phone.get_by_label("Find a site").fill(words)
        with phone.expect_navigation():
            phone.get_by_role("button", name="Find").tap()
        expect(names).to_have_text([f"sample-{site}" for site in sites])
    phone.get_by_role("link", name="Show all sites").tap()
    expect(names).to_have_count(7)


def test_a_hidden_queue_is_unknown_and_its_glideins_are_named(serve, page):
    server = serve("--no-auth", sites={"oak": ("slurm", 10, 0, "")}, ages=[0])
    ours = job(count=77, own=True, label=tag_prefix("oak"))
    hidden = report()
    hidden.total, hidden.partitions = summarize(
        snapshot(ours, all_users=False, nodes=None), "oak", set()
    )
    server.send("oak", hidden)
    page.goto(server.pages)
    for label in ("Jobs running", "Jobs idle", "Free CPUs"):
        expect(page.locator(".tiles .card", has_text=label)).to_contain_text("? no site tells")
    assert page.locator("tbody svg").count() == 0
    for _ in ("the overview", "the site's page"):
        row = page.locator("tbody tr").first
        for label in ("Running", "Idle", "Idle time", "Free CPUs"):
            expect(cell(row, label)).to_have_text("?")
        expect(cell(row, "Glideins")).to_contain_text("77 waiting")
        with page.expect_navigation():
            row.get_by_role("link").click()
    expect(page.locator("#queue figcaption")).to_contain_text(["Glideins"] * 6)

    server.send("oak", reading(job(eligible_at=NOW - 60), job(eligible_at=NOW - 180)))
    hurry(page)
    expect(cell(row, "Idle time")).to_have_text("2m avg min 1m, max 3m")


def test_ranking_by_keyboard_repeats_the_job_and_names_what_is_wrong(serve, page):
    server = serve("--no-auth", ages=[0])
    server.send("blind", report())
    page.goto(server.pages)
    for key in ["Tab"] * 6 + ["Enter"]:
        page.keyboard.press(key)
    expect(page.locator('header [aria-current="page"]')).to_contain_text("Where would a job go?")
    page.get_by_label("Memory").focus()
    for key in [*"128", "Tab", "1", "Tab", "2", "Enter"]:
        page.keyboard.press(key)
    understood = page.locator("#understood .chip")
    expect(understood).to_have_text(["1 CPU", "128 MB of memory", "1 GPU", "walltime 2 seconds"])
    expect(page.get_by_role("row", name="sample-alder")).to_contain_text("no node has any GPU")
    expect(page.get_by_role("row", name="blind")).to_contain_text("not checked for CPUs, memory")
    page.get_by_role("link", name="Rank for 2h").press("Enter")
    expect(understood).to_have_text(["1 CPU", "128 MB of memory", "1 GPU", "walltime 2 hours"])
    page.get_by_label("Memory").fill("lots")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("Memory: 'lots' is not a size")
    expect(page.get_by_label("Memory")).to_be_focused()


def test_ranking_by_touch_says_which_resource_is_short(serve, phone):
    server = serve("--no-auth", ages=[0])
    server.send("busy", full_report())
    phone.goto(server.pages)
    phone.get_by_role("link", name="Rank", exact=True).tap()
    phone.get_by_label("GPUs").fill("2")
    phone.get_by_role("button", name="Rank").tap()
    expect(phone.get_by_role("row", name="busy")).to_contain_text("Short of GPUs (1 free)")


def test_an_unknown_path_is_a_page_with_styles_and_links(serve, phone):
    server, missing = serve("--no-auth", ages=[0]), []
    phone.on("response", lambda reply: reply.status >= 400 and missing.append(reply.url))
    paths = ["site/", "a/b/c?d=/e", "static/none.css"]
    for path in paths:
        phone.goto(server.pages + path)
        expect(phone.locator("h1")).to_have_text("Not found")
        expect(phone.locator("header")).to_have_css("display", "flex")
        phone.get_by_role("link", name="Rank").tap()
        expect(phone).to_have_url(server.pages + "rank")
    assert missing == [server.pages + path for path in paths]


def test_every_page_fits_every_width_with_long_names_and_large_numbers(serve, page):
    server, colours, cut_off = serve("--no-auth", ages=[120, 60, 0], pool=True), set(), []
    jobs = [
        job(state, [LONG], count=987_654, eligible_at=NOW - 10**6)
        for state in ("idle", "running", "held")
    ]
    large = reading(*jobs, nodes=[node((987_654, 10**10, 98_765), partitions=[LONG])])
    large.total.glideins, large.scheduler = large.total.jobs, LONG
    large.problems, large.decisions = [Problem(LONG, LONG)], [Decision(LONG, None, LONG)]
    server.send(LONG, large)
    sites = [f"site?name={quote(LONG)}&partition={quote(LONG)}", "site?name=sample-cedar"]
    others = [f"rank?gpus=1&tool={LONG}", "job?site=sample-cedar&cluster=cedar&id=4711"]
    plain = [path[1:] for path in PAGES if path not in ("/site", "/job")]
    for path in [*plain, *sites, *others, "sign-in", f"site?name=no{LONG}"]:
        assert page.goto(server.pages + path).ok == ("=no" not in path)
        for width in WIDTHS:
            page.set_viewport_size({"width": width, "height": 700})
            if found := page.evaluate(CUT_OFF):
                cut_off.append((path[:20], width, found))
    assert cut_off == []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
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
