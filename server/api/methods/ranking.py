"""The RPC method by which a job router asks where a job will finish soonest."""

from dataclasses import dataclass

from glideway.common.messages.ranking import RankCall, Ranking
from glideway.server.auth.caller import Caller
from glideway.server.ranking.router import Router


@dataclass
class RankMethods:
    """The handler of `rank`."""

    router: Router

    async def rank(self, caller: Caller, call: RankCall) -> Ranking:
        caller.require_reader()
        return self.router.answer(call)
