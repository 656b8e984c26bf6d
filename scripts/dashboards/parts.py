"""The pieces of Grafana's dashboard JSON."""

from string import ascii_uppercase
from typing import Any

Json = dict[str, Any]

SOURCE = {"type": "graphite", "uid": "${datasource}"}
COLUMNS = 24


def variable(name: str, kind: str, query: str, description: str, **more: object) -> Json:
    names = {"name": name, "label": name.capitalize(), "description": description}
    return {**names, "type": kind, "query": query, **more}


def preset(name: str, kind: str, values: list[str], description: str) -> Json:
    options = [{"text": value, "value": value, "selected": value == values[0]} for value in values]
    return variable(name, kind, ",".join(values), description, current=options[0], options=options)


def found(name: str, query: str, description: str, many: bool = False, sort: int = 5) -> Json:
    """Lists one level of Graphite's tree, anew for each time range."""
    result = variable(name, "query", query, description, datasource=SOURCE, refresh=2, sort=sort)
    if many:
        everything = {"text": "All", "value": "$__all"}
        result |= {"multi": True, "includeAll": True, "allValue": "*", "current": everything}
    return result


def address(page: str, *variables: str) -> str:
    kept = [f"${{{name}:queryparam}}" for name in ("datasource", "prefix", *variables)]
    return f"/d/glideway-{page}?{'&'.join(kept)}"


def link(title: str, url: str) -> Json:
    switches = {"keepTime": True, "includeVars": False, "asDropdown": False, "targetBlank": False}
    looks = {"title": title, "tooltip": "", "icon": "dashboard", "tags": []}
    return {"type": "link", "url": url, **looks, **switches}


def panel(
    kind: str, title: str, about: str, targets: list[str], options: Json, field: Json
) -> Json:
    return {
        "type": kind,
        "title": title,
        "description": about,
        "datasource": SOURCE,
        # The visual editor would rewrite nested functions.
        "targets": [
            {"refId": letter, "target": target, "textEditor": True}
            for letter, target in zip(ascii_uppercase, targets, strict=False)
        ],
        "options": options,
        "fieldConfig": {"defaults": field, "overrides": []},
    }


def chart(title: str, about: str, unit: str, *targets: str, **style: object) -> Json:
    options = {
        "legend": {"showLegend": True, "displayMode": "list", "placement": "bottom", "calcs": []},
        "tooltip": {"mode": "multi", "sort": "desc"},
    }
    custom = {"drawStyle": "line", "showPoints": "auto", "spanNulls": False, **style}
    field = {"unit": unit, "min": 0, "color": {"mode": "palette-classic"}, "custom": custom}
    return panel("timeseries", title, about, list(targets), options, field)


def bars(title: str, about: str, *targets: str) -> Json:
    style = {"drawStyle": "bars", "barAlignment": 1, "fillOpacity": 80, "showPoints": "never"}
    stacked = chart(title, about, "short", *targets, stacking={"mode": "normal"}, **style)
    return stacked | {"maxDataPoints": 60}


def number(title: str, about: str, unit: str, target: str, pick: str = "lastNotNull") -> Json:
    options = {
        "reduceOptions": {"calcs": [pick]},
        "orientation": "auto",
        "textMode": "value",
        "colorMode": "none",
        "graphMode": "none",
        "justifyMode": "auto",
        "wideLayout": True,
        "showPercentChange": False,
        "percentChangeColorMode": "standard",
    }
    return panel("stat", title, about, [target], options, {"unit": unit, "noValue": "unknown"})


def current(title: str, about: str, unit: str, target: str) -> Json:
    """Reads the finest archive at any zoom, and never an old value in place of a missing one."""
    return number(title, about, unit, target, "last") | {"timeFrom": "5m", "hideTimeOverride": True}


def lights(title: str, about: str, target: str) -> Json:
    result = current(title, about, "none", target)
    states = {"0": {"text": "no data", "color": "red"}, "1": {"text": "ok", "color": "green"}}
    result["options"] |= {"textMode": "value_and_name", "colorMode": "background"}
    result["fieldConfig"]["defaults"]["mappings"] = [{"type": "value", "options": states}]
    return result


def leading_to_site(sites: Json) -> Json:
    url = address("site", "scope", "hold") + "&var-site=${__series.name}&${__url_time_range}"
    sites["fieldConfig"]["defaults"]["links"] = [{"title": "Open ${__series.name}", "url": url}]
    return sites


def laid_out(rows: list[list[Json]]) -> list[Json]:
    panels: list[Json] = []
    top = 0
    for row in rows:
        width, height = COLUMNS // len(row), 4 if row[0]["type"] == "stat" else 8
        for column, each in enumerate(row):
            place = {"x": column * width, "y": top, "w": width, "h": height}
            panels.append({"id": len(panels) + 1, **each, "gridPos": place})
        top += height
    return panels


def dashboard(
    page: str, about: str, variables: list[Json], links: list[Json], rows: list[list[Json]]
) -> Json:
    ours = {"text": "Glideway", "value": "glideway-graphite"}
    common = [
        variable("datasource", "datasource", "graphite", "The Graphite to read", current=ours),
        preset("prefix", "textbox", ["glideway"], "The server's `prefix` setting"),
    ]
    return {
        "uid": f"glideway-{page}",
        "title": f"Glideway {page}",
        "description": about,
        "tags": ["glideway"],
        "schemaVersion": 39,
        "graphTooltip": 1,
        "refresh": "1m",
        "time": {"from": "now-3h", "to": "now"},
        "links": links,
        "templating": {"list": common + variables},
        "panels": laid_out(rows),
    }
