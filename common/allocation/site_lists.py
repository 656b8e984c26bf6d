"""The clauses of START that enforce a job's `DESIRED_Sites` and `UNDESIRED_Sites`.

condor_submit adds nothing to a job's Requirements for these lists, so the worker must check them.
To evaluate them in Python, import htcondor2 first: classad2 alone lacks the stringList functions.
"""


def _listed(attribute: str) -> str:
    """Whether a job's list names the site. Split at commas alone, it can hold names with spaces."""
    arguments = f'MY.GLIDEIN_Site, TARGET.{attribute} ?: ""'
    return f'stringListIMember({arguments}) || stringListIMember({arguments}, ",")'


SITE_LISTS: tuple[str, str] = (
    f'stringListSize(TARGET.DESIRED_Sites ?: "") == 0 || {_listed("DESIRED_Sites")}',
    f"!({_listed('UNDESIRED_Sites')})",
)
