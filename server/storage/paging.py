"""The pages of the method `history`.

A caller asks for each page with the time of the last report that it got. So a page ends between
two times if it can. If all of its reports have one time, and more have it too, the last one's time
is raised by one float's spacing for each report delivered, which tells where to go on.
"""

import math
from collections.abc import Iterable, Iterator

import msgspec
from msgspec import Raw

PAGE_BYTES = 512 * 1024

_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode


def place(since: float, time: float, reports: int) -> int:
    """Returns how many of the `reports` of that `time`, the last up to `since`, were delivered."""
    delivered = (since - time) / math.ulp(time)
    return round(delivered) if 0 < delivered < reports else reports


def page(
    reports: Iterable[tuple[float, bytes]], limit: int, resumed: tuple[float, int]
) -> list[Raw]:
    """Returns a page from times and reports. `resumed` is a time, and its reports delivered."""
    taken, following = _fill(iter(reports), limit)
    if taken and following == (time := taken[-1][0]):
        if taken[0][0] < time:
            taken = [each for each in taken if each[0] < time]
        else:
            delivered = len(taken) + (resumed[1] if resumed[0] == time else 0)
            marked = {"time": time + delivered * math.ulp(time)}
            taken[-1] = time, msgspec.json.encode(_decode_fields(taken[-1][1]) | marked)
    return [msgspec.json.decode(body, type=Raw) for _, body in taken]  # checks the JSON


def _fill(
    reports: Iterator[tuple[float, bytes]], limit: int
) -> tuple[list[tuple[float, bytes]], float | None]:
    """Returns the reports that fit, and the time of the next."""
    taken: list[tuple[float, bytes]] = []
    size = 0
    for time, body in reports:
        if len(taken) == limit or size >= PAGE_BYTES:
            return taken, time
        taken.append((time, body))
        size += len(body)
    return taken, None
