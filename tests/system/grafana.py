"""Asks Graphite as Grafana would, and checks dashboards against Grafana's schema."""

import json
import re
import shutil
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

from tests.support import ROOT

FOLDER = ROOT / "deploy" / "grafana"
DASHBOARDS = {file.stem: json.loads(file.read_text()) for file in FOLDER.glob("dashboards/*.json")}
ALL = "$__all"


def variables(page):
    return {each["name"]: each for each in DASHBOARDS[page]["templating"]["list"]}


def panel(page, title):
    (found,) = (each for each in DASHBOARDS[page]["panels"] if each["title"] == title)
    return found


def fill(text, page, chosen):
    """Only the dashboard's own variables exist, and only a multi-value one takes a list."""

    def value(match):
        variable = variables(page)[match[1]]
        choice = chosen.get(match[1]) or variable["current"]["value"]
        if choice == ALL:
            return variable["allValue"]
        if isinstance(choice, list):
            assert variable["multi"]
            return choice[0] if len(choice) == 1 else "{" + ",".join(choice) + "}"
        return choice

    return re.sub(r"\$(\w+)", value, text)


class Grafana:
    def __init__(self, port):
        self.port = port

    def options(self, page, name, chosen, since, until):
        query = fill(variables(page)[name]["query"], page, chosen)
        form = {"query": query, "from": since, "until": until}
        wanted = variables(page)[name].get("regex", "").strip("/")
        names = (node["text"] for node in self._post("metrics/find", form))
        return {each for each in names if re.search(wanted, each)}

    def draw(self, page, title, chosen, since, until, width=10_000):
        """{legend: [(time, value or None), ...]} of all the panel's queries."""
        shown = panel(page, title)
        form = {
            "target": [fill(each["target"], page, chosen) for each in shown["targets"]],
            "from": since,
            "until": until,
            "maxDataPoints": min(width, shown.get("maxDataPoints", width)),
            "format": "json",
            "noCache": 1,
        }
        reply = self._post("render", form)
        drawn = {each["target"]: [(at, v) for v, at in each["datapoints"]] for each in reply}
        assert len(drawn) == len(reply), "two series share a legend"
        return drawn

    def _post(self, path, form):
        body = urllib.parse.urlencode(form, doseq=True).encode()
        with urllib.request.urlopen(f"http://127.0.0.1:{self.port}/{path}", body, 30) as reply:
            return json.load(reply)


def schema_errors(dashboards, folder):
    """{name: what tsc says} for those that fail. Only in a literal does it see unknown keys."""
    modules = ROOT / "build" / "grafana-schema" / "node_modules"
    assert modules.exists(), "run scripts/grafana-schema first"
    (folder / "node_modules").symlink_to(modules)
    shutil.copy(Path(__file__).parent / "grafana_schema" / "dashboard.ts", folder)
    for name, dashboard in dashboards.items():
        (folder / f"{name}.ts").write_text(
            'import type { DashboardJson } from "./dashboard";\n'
            f"export const dashboard: DashboardJson = {json.dumps(dashboard, indent=1)};\n"
        )
    flags = ["--noEmit", "--strict", "--skipLibCheck", "--lib", "es2022", "--module", "preserve"]
    command = ["node", modules / "typescript/bin/tsc", *flags, *(f"{n}.ts" for n in dashboards)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    errors = dict(re.findall(r"^(\S+)\.ts\(\d+,\d+\): (.*(?:\n .*)*)", done.stdout, re.MULTILINE))
    assert bool(errors) == bool(done.returncode), done.stdout + done.stderr
    return errors
