"""The protocol's version, its error codes, and the parameters and results of the simple methods."""

from enum import IntEnum
from typing import Annotated

from msgspec import Meta, Struct

from glideway.common.messages.fields import Name, Text, Time
from glideway.common.messages.glideins import (
    MAX_SHAPES,
    Need,
)
from glideway.common.messages.report import Report

PROTOCOL = 1
MAX_MESSAGE_BYTES = 1024 * 1024


class ErrorCode(IntEnum):
    """JSON-RPC error codes: the standard ones, and ours from -32001 on."""

    PARSE_ERROR = -32700
    INVALID_REQUEST = -32600
    METHOD_NOT_FOUND = -32601
    INVALID_PARAMS = -32602
    INTERNAL_ERROR = -32603
    UNAUTHORIZED = -32001
    FORBIDDEN = -32002
    TOO_FAST = -32003
    UNAVAILABLE = -32004
    UNSUPPORTED = -32005


class Hello(Struct):
    """The parameters of `hello`, the first call on a connection."""

    site: Name | None = None
    protocol: int = PROTOCOL


class Welcome(Struct):
    """The result of `hello`."""

    protocol: int
    time: float
    server_version: str
    standby: bool = False
    shared: bool = False  # it shares a database with other servers, of which one is active


class ReportCall(Struct):
    """The parameters of `report`."""

    site: Name
    report: Report
    clock_offset: Annotated[float, Meta(ge=-1e11, le=1e11)] = 0  # how far the site is ahead
    protocol: int = PROTOCOL


class Receipt(Struct):
    """The result of `report`. It means that the report is on the server's disk."""

    time: float
    duplicate: bool = False
    notes: list[str] = []


class StatusQuery(Struct):
    """The parameters of `status`. Without a site, it asks for all that the caller may see."""

    site: Name | None = None


class HistoryQuery(Struct):
    """The parameters of `history`."""

    site: Name
    since: float = 0
    limit: Annotated[int, Meta(ge=1, le=1000)] = 1000


class NoParameters(Struct):
    """The parameters of a method that takes none."""


class DemandCall(Struct):
    """The parameters of `set_demand`."""

    needs: Annotated[list[Need], Meta(max_length=MAX_SHAPES)]
    note: Text = ""  # shown with the demand, in `status` and on the pages


class SiteCall(Struct):
    """The parameters of a method that acts on one site, such as `undrain`."""

    site: Name


class PurgeCall(Struct):
    """The parameters of `purge_usage`. The whole day of `since`, in UTC, is deleted too."""

    site: Name
    since: Time = 0


class DrainCall(Struct):
    """The parameters of `drain`. By default it starts now and lasts until `undrain`."""

    site: Name
    start: Time = 0
    end: Time | None = None
    reason: Text = ""
    retire: bool = False
