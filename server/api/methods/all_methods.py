"""The table of all JSON-RPC methods. docs/reference/protocol.md describes each."""

from glideway.common.messages import calls
from glideway.common.messages.glideins import AllocationCall
from glideway.common.messages.ranking import RankCall
from glideway.common.messages.statistics import JobsCall, QueueImport, StatsQuery, TimesImport
from glideway.common.messages.usage import RecordsQuery, UsageQuery
from glideway.common.messages.why import DemandQuery, WhyQuery
from glideway.server.api.jsonrpc import Methods, refusal, typed
from glideway.server.api.methods.glideins import GlideinMethods
from glideway.server.api.methods.pyglidein import Monitoring, PyglideinMethods
from glideway.server.api.methods.ranking import RankMethods
from glideway.server.api.methods.sites import SiteMethods
from glideway.server.api.methods.statistics import StatisticsMethods
from glideway.server.api.methods.status import StatusMethods
from glideway.server.api.methods.usage import UncheckedRecords, UsageMethods
from glideway.server.api.methods.why import WhyMethods
from glideway.server.auth.caller import TOKEN_NEEDED
from glideway.server.standby import Standby

_PYGLIDEIN_METHODS = ("get_state", "monitoring")  # all that a caller without a token may call


def method_table(
    sites: SiteMethods,
    status: StatusMethods,
    why: WhyMethods,
    glideins: GlideinMethods,
    ranking: RankMethods,
    statistics: StatisticsMethods,
    usage: UsageMethods,
    pyglidein: PyglideinMethods,
    standby: Standby,
) -> Methods:
    """Returns each method's name, with its handler and the type of its parameters.

    A handler first checks that the caller's role allows the call.
    """
    return {
        "hello": typed(sites.hello, calls.Hello),
        "report": typed(sites.report, calls.ReportCall),
        "forget": typed(sites.forget, calls.SiteCall),
        "status": typed(status.status, calls.StatusQuery),
        "demand": typed(status.demand, DemandQuery),
        "why": typed(why.why, WhyQuery),
        "history": typed(status.history, calls.HistoryQuery),
        "allocation": typed(glideins.allocation, AllocationCall),
        "set_demand": typed(glideins.set_demand, calls.DemandCall),
        "drain": typed(glideins.drain, calls.DrainCall),
        "undrain": typed(glideins.undrain, calls.SiteCall),
        "rank": typed(ranking.rank, RankCall),
        "stats": typed(statistics.stats, StatsQuery),
        "add_jobs": typed(statistics.add_jobs, JobsCall),
        "import_times": typed(statistics.import_times, TimesImport),
        "import_queue": typed(statistics.import_queue, QueueImport),
        "add_records": typed(usage.add_records, UncheckedRecords),
        "usage": typed(usage.usage, UsageQuery),
        "records": typed(usage.records, RecordsQuery),
        "purge_usage": typed(usage.purge_usage, calls.PurgeCall),
        "promote": typed(standby.promote, calls.NoParameters),
        "get_state": typed(pyglidein.get_state, calls.NoParameters),
        "monitoring": typed(pyglidein.monitoring, Monitoring),
    }


def without_token(methods: Methods) -> Methods:
    """Returns the table for a caller who has no token, and is let in by its address."""
    needs_token = refusal(calls.ErrorCode.METHOD_NOT_FOUND, TOKEN_NEEDED)
    return {name: methods[name] if name in _PYGLIDEIN_METHODS else needs_token for name in methods}
