"""Graphite targets that stay true at every zoom. docs/integrations/grafana.md explains them."""

ROOT = "stats.gauges.$prefix"


def held(path: str) -> str:
    """Each value stands until the site's next report, for at most `hold`.

    A window shorter than the storage step is empty, so old archives take the fallback.
    """
    recent = f"removeEmptySeries(movingWindow({path}, '$hold', 'last'))"
    return f"fallbackSeries({recent}, keepLastValue({path}, 1))"


def increase(counter: str) -> str:
    """A window of one point changes no value, but fetches the step before the range."""
    return f"movingWindow(nonNegativeDerivative(keepLastValue({held(counter)})), 1, 'sum')"


def by_name(target: str, path: str, variable: str) -> str:
    """Levels count from the end, since a prefix may have dots."""
    levels = path.split(".")
    return f"aliasByNode({target}, {levels.index(variable) - len(levels)})"


def named(target: str, name: str) -> str:
    return f"alias({target}, '{name}')"


def merged(target: str, how: str) -> str:
    """How points merge when there are more of them than pixels."""
    return target if how == "average" else f"consolidateBy({target}, '{how}')"


def each(path: str, variable: str, how: str = "average") -> str:
    return by_name(merged(held(path), how), path, variable)


def one(path: str, name: str, how: str = "average") -> str:
    return named(merged(held(path), how), name)


def as_stored(path: str, name: str, how: str = "average") -> str:
    """For a series with a point in every step. It bridges one step that a late point has missed."""
    return named(merged(f"keepLastValue({path}, 1)", how), name)


def total(path: str, name: str, how: str = "average") -> str:
    return named(merged(f"sumSeries({held(path)})", how), name)


def submissions(counter: str, variable: str) -> str:
    return by_name(merged(increase(counter), "sum"), counter, variable)


def all_submissions(counter: str) -> str:
    """A running sum, since Graphite cuts off the first points of a series that it merges."""
    return named(merged(f"integral(sumSeries({increase(counter)}))", "max"), "submitted")


def reporting(path: str) -> str:
    """1 or 0 for each site, also for one with no point in the range."""
    never = f"filterSeries(isNonNull({path}), 'max', '=', 0)"
    both = f"group(isNonNull({held(path)}), {never})"
    return by_name(merged(f"groupByNodes({both}, 'max', -4, -3)", "last"), "$site.total", "$site")


def over_days(daily: str) -> str:
    """The running sum of the days that begin in the range.

    Graphite leaves out a point at the very start of a range, which the shift brings in. For a range
    without any point it gives the next one, which a window of one point takes out.
    """
    within = f"movingWindow({daily}, 1, 'sum')"
    return f"integral(sumSeries(timeShift({within}, '1s', false)))"
