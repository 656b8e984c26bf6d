"""The panels of glideins' hours: their usage, and their budgets."""

from parts import Json, bars, chart, current, number
from queries import ROOT, by_name, held, merged, named, one, over_days

GLIDEINS = f"{ROOT}.$site.total.glideins"
DAILY = f"{GLIDEINS}.daily"
KNOWN = f"{DAILY}.{{starting,idle,busy}}_core_hours"  # all that the glideins' logs account for
BUDGETS = (f"{GLIDEINS}.budget", f"{GLIDEINS}.kinds.*.budget")

UNITS = {"core_hours": "core-hours", "gpu_hours": "GPU-hours"}
PARTS = {  # of the charged core-hours
    "completed": "Ran jobs that finished there.",
    "killed": "Ran jobs that did not finish there.",
    "starting": "Passed before the glideins could take jobs.",
    "idle": "Passed without a job.",
    "unknown": "Of glideins that still run, or whose logs say nothing.",
}
WHOLE_DAYS = "It counts the UTC days that begin in the time range."


def summed(title: str, about: str, metric: str) -> Json:
    target = named(merged(over_days(f"{DAILY}.{metric}"), "max"), "hours")
    return number(title, f"{about} {WHOLE_DAYS}", "locale", target)


def headline() -> list[Json]:
    completed = over_days(f"{DAILY}.completed_core_hours")
    share = named(merged(f"divideSeries({completed}, {over_days(KNOWN)})", "last"), "completed")
    about = f"Completed core-hours over starting, idle and busy ones. {WHOLE_DAYS}"
    return [
        *(
            summed(f"Charged {words}", "What the schedulers allocated.", f"charged_{unit}")
            for unit, words in UNITS.items()
        ),
        summed("Busy core-hours", "Ran jobs, whether completed or killed.", "busy_core_hours"),
        summed("Completed core-hours", PARTS["completed"], "completed_core_hours"),
        summed("Killed core-hours", PARTS["killed"], "killed_core_hours"),
        number("Completed share", about, "percentunit", share),
    ]


def parts() -> Json:
    about = " ".join(f"{part.capitalize()}: {meaning}" for part, meaning in PARTS.items())
    targets = (named(merged(f"sumSeries({DAILY}.{p}_core_hours)", "sum"), p) for p in PARTS)
    return bars("Where the core-hours went", about, *targets)


def by_site() -> list[Json]:
    titles = {f"charged_{unit}": f"Charged {words}" for unit, words in UNITS.items()}
    titles["completed_core_hours"] = "Completed core-hours"
    return [
        bars(
            f"{title} by site",
            "Each bar is a UTC day, or several in a long range.",
            by_name(merged(f"{DAILY}.{metric}", "sum"), f"{DAILY}.{metric}", "$site"),
        )
        for metric, title in titles.items()
    ]


def shares() -> Json:
    about = "Of each UTC day's starting, idle and busy core-hours. The distance is killed work."
    targets = (
        named(f"divideSeries({DAILY}.{part}_core_hours, sumSeries({KNOWN}))", part)
        for part in ("busy", "completed")
    )
    return chart("Completed share of glideins", about, "percentunit", *targets) | {
        "timeFrom": "14d"
    }


def budgets_now() -> list[Json]:
    days = ", ".join(held(f"{budget}.*.runs_out") for budget in BUDGETS)
    first = named(merged(f"scale(minSeries({days}), 1000)", "last"), "runs out")
    about = "When the first budget of the site or its kinds runs out, at the recent rate."
    return [
        *(
            current(
                f"Budget left in {words}",
                "What is neither spent nor reserved of the whole site's budget, if it has one.",
                "locale",
                one(f"{BUDGETS[0]}.{unit}.left", "left", "last"),
            )
            for unit, words in UNITS.items()
        ),
        current("Budget runs out", about, "dateTimeAsIso", first),
    ]


def budgets() -> list[Json]:
    about = (
        "The whole site's budget. Waiting and running glideins reserve their remaining walltime."
    )
    amounts = ("total", "spent", "reserved", "left")
    kinds = merged(held(f"{BUDGETS[1]}.*.left"), "last")
    return [
        *(
            chart(
                f"Budget in {words}",
                about,
                "short",
                *(one(f"{BUDGETS[0]}.{unit}.{amount}", amount, "last") for amount in amounts),
            )
            for unit, words in UNITS.items()
        ),
        chart(
            "Budget left by kind",
            "The hours that are neither spent nor reserved, of each kind that has a budget.",
            "short",
            f"aliasByNode({kinds}, -4, -2)",
        ),
    ]
