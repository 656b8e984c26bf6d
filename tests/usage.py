"""Records of glideins for the tests of accounting."""

from glideway.common.messages.usage import Activity, GlideinRecord, Work

HOUR, DAY = 3600, 86400
MIDNIGHT = 1_801_353_600  # 2027-01-31, so that a month ends a day later


def glidein(id="g", start=0, hours=1, work=None, *, origin=MIDNIGHT, **fields):
    """A glidein of 2 cores. Times are in hours after `origin`, and `hours=None` still runs."""
    started = origin + start * HOUR
    defaults = {
        "kind": "cpu",
        "cpus": 2,
        "walltime": 48 * HOUR,
        "submitted": started,
        "started": started,
        "ended": None if hours is None else started + hours * HOUR,
        "activity": None if work is None else Activity(0, work),
    }
    return GlideinRecord(id=id, **{**defaults, **fields})


def work(start=0, end=1, cores=2, fate="completed", user="ann", group="ice", jobs=1):
    return Work(start * HOUR, end * HOUR, cores, fate, jobs, user, group)
