"""The demo's pages, in real Chromium."""

import re

from playwright.sync_api import expect

from glideway.cli.demo.workload import SAMPLES_NOTE
from tests.cli.test_demo import client_of, running_demo
from tests.support import eventually


def test_the_pages_label_the_samples_and_show_an_ended_client(page):
    with running_demo("--duration=10m") as demo:
        pages = next(line for line in demo.stdout if "dashboard" in line).split()[-1]
        assert any("Sample workload" in line for line in demo.stdout)
        client_of("sample-campus", demo).kill()
        page.goto(pages)
        main, rows = page.locator("main"), page.get_by_role("row")
        expect(main).to_contain_text(SAMPLES_NOTE)
        expect(main).to_contain_text("can run 1 idle job")
        expect(rows.filter(has_text="sample-campus")).to_contain_text(re.compile("stale|offline"))
        expect(rows.filter(has_text="sample-broken")).to_contain_text("health check")
        page.get_by_role("link", name="sample-broken").first.click()
        expect(page.locator("pre").first).to_contain_text("fails on purpose")

        page.goto(pages + "demand")
        expect(main).to_contain_text(SAMPLES_NOTE)
        expect(rows.filter(has_text="512 CPUs").first).to_contain_text("none")
        page.goto(pages + "usage")
        expect(main).to_contain_text("20,000 core-hours")
        eventually(lambda: page.reload() and rows.filter(has_text="sample-hpc").count(), 60, 1)
