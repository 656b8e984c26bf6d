"""Turns a predictor's state into bytes and back, behind a header with a format and a checksum."""

import zlib
from typing import TypeVar

from msgspec import DecodeError, Struct, msgpack

from glideway.common.errors import StateError

State = TypeVar("State", bound=Struct)


def dump(state: Struct, version: int) -> bytes:
    body = msgpack.encode(state)
    return _header(body, version) + body


def load(data: bytes, kind: type[State], version: int) -> State:
    """Reads what `dump` wrote. Raises StateError if it is damaged, or in another format."""
    header, body = data[:5], data[5:]
    if header != _header(body, version):
        raise StateError("a saved wait predictor is damaged, or from another release")
    try:
        return msgpack.decode(body, type=kind)
    except DecodeError as error:
        raise StateError(f"a saved wait predictor cannot be read: {error}") from None


def _header(body: bytes, version: int) -> bytes:
    return bytes([version]) + zlib.crc32(body).to_bytes(4)
