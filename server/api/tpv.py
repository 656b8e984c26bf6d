"""The TPV metascheduler's API, with both its current and its earlier field names."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from glideway.common.errors import RpcError
from glideway.common.messages.calls import ErrorCode
from glideway.common.messages.fields import Name, Text
from glideway.common.messages.ranking import MAX_CANDIDATES, Datasets, JobQuery, Quantity, RankCall
from glideway.server.api.http import GuardedPost
from glideway.server.api.jsonrpc import COSTS
from glideway.server.auth.caller import Caller
from glideway.server.ranking.router import Router
from glideway.server.settings import Location, Network

_EARLIER_NAMES = {
    "static_objectstores_info": "objectstores",
    "static_dataset_info": "datasets",
    "dataset_attributes": "datasets",
    "static_job_info": "job_info",
    "current_dest_info": "destinations",
}


class _Place(Struct, kw_only=True):
    latitude: Annotated[float, Meta(ge=-90, le=90)] | None = None
    longitude: Annotated[float, Meta(ge=-360, le=360)] | None = None

    @property
    def location(self) -> Location:
        known = self.latitude is not None and self.longitude is not None
        return Location(self.latitude, self.longitude) if known else Location()


class _Destination(_Place):
    id: Name


class _JobInfo(Struct):
    tool_id: Text | None = None
    mem: Quantity | None = None  # GB
    cores: Quantity | None = None
    gpus: Quantity | None = None


class _Request(Struct):
    destinations: Annotated[list[_Destination], Meta(max_length=MAX_CANDIDATES)]
    objectstores: dict[str, _Place] | None = None
    datasets: Datasets | None = None
    job_info: _JobInfo = field(default_factory=_JobInfo)


class ProcessDataPost(GuardedPost):
    """The route `/process_data`. A router in `router_addresses` needs no token."""

    router: Router
    networks: Sequence[Network]

    def caller_without_token(self, address: str) -> Caller | None:
        return self.auth.by_address(address, self.networks, "reader", "router")

    async def post(self) -> None:
        self.caller.require_reader()
        await self.caller.share.in_turn(self._answer)

    async def _answer(self) -> None:
        self.caller.spend(COSTS["rank"])
        try:
            names = sorted_destinations(self.router, bytes(self.body or b""))
        except (ValueError, RecursionError) as error:
            raise RpcError(ErrorCode.INVALID_PARAMS, str(error)) from None
        self.send_json(msgspec.json.encode({"sorted_destinations": names}))


def sorted_destinations(router: Router, body: bytes) -> list[str]:
    """Returns the request's destinations, the best first. Raises ValueError for a bad request.

    If all are excluded it returns them all, because an empty list would make TPV fail the job.
    """
    given = msgspec.json.decode(body, type=dict[str, Any])
    renamed = {_EARLIER_NAMES.get(key, key): value for key, value in given.items()}
    request = msgspec.convert(renamed, _Request, strict=False)
    info, names = request.job_info, [each.id for each in request.destinations]
    job = JobQuery(
        info.tool_id, info.cores, (info.mem or 0) * 1024, info.gpus, None, request.datasets
    )
    stores = {name: place.location for name, place in (request.objectstores or {}).items()}
    locations = {each.id: each.location for each in request.destinations}
    ranking = router.answer(RankCall(job, names), stores, locations)
    return [each.site for each in ranking.ranked] or names
