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
    PARSE_ERROR = -32700
    INVALID_REQUEST = -32600
    INVALID_PARAMS = -32602
    INTERNAL_ERROR = -32603
    UNAUTHORIZED = -32001
    FORBIDDEN = -32002
    TOO_FAST = -32003
    UNAVAILABLE = -32004
    UNSUPPORTED = -32005


class Hello(Struct):
    site: Name | None = None
    protocol: int = PROTOCOL


class Welcome(Struct):
    protocol: int
    time: float
    server_version: str
    standby: bool = False


class ReportCall(Struct):
    site: Name
    report: Report
    clock_offset: Annotated[float, Meta(ge=-1e11, le=1e11)] = 0  # the site's clock less ours
    protocol: int = PROTOCOL


class Receipt(Struct):
    """The report is on the server's disk."""

    time: float
    duplicate: bool = False
    notes: list[str] = []


class StatusQuery(Struct):
    site: Name | None = None


class HistoryQuery(Struct):
    site: Name
    since: float = 0
    limit: Annotated[int, Meta(ge=1, le=1000)] = 1000


class NoParameters(Struct):
    pass


class DemandCall(Struct):
    needs: Annotated[list[Need], Meta(max_length=MAX_SHAPES)]


class SiteCall(Struct):
    site: Name


class DrainCall(Struct):
    site: Name
    start: Time = 0
    end: Time | None = None
    reason: Text = ""
