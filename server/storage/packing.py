"""The stored form of a report: its JSON, compressed unless it is short.

A report is too short to teach zlib its field names, so they are given as a preset dictionary.
"""

import zlib

import msgspec

_SHORT_BYTES = 600  # compressing these would cost more than the rest of storing them
_WINDOW_BITS, _MEMORY_LEVEL, _LEVEL = 13, 5, 2  # zlib clears its tables for each report

# Stored reports cannot be read without exactly these bytes. For other ones, add a format.
_DICTIONARY = (
    b'"error":null,"notes":[],"supply":null,"decisions":[{"kind":"cpu","shape":{"cpus":1,'
    b'"memory_mb":2000,"gpus":0,"disk_mb":0,"walltime":86400},"limit":"demand","granted":0,'
    b'"start":0,"cancel":0,"backing_off":false,"counted":null}],"failures":[],"starts":[["'
    b'"finished":[{"wait":0.0,"run":0.0,"tool":"","partition":"","succeeded":false,"count":'
    b'"watched":[],"problems":[],"can_retire":true,"terms":{},"budgets":[]}'
    b'{"id":"","time":1,"interval":60.0,"lifetime":null,"scheduler":"slurm","client_version":"'
    b'","read_seconds":0.,"error":null,"notes":[],"total":{"jobs":{"submitted":0,'
    b'"submitted_total":1,"running":1,"idle":1,"held":0,"min_idle_time":0.0,"avg_idle_time":0.0,'
    b'"max_idle_time":0.0,"requested":{"running":{"cpus":0,"memory_mb":0,"gpus":0},"idle":{"cpus":'
    b'0,"memory_mb":0,"gpus":0}},"useful_share":0.},"glideins":{"submitted":0,"submitted_total":'
    b'},"capacity":{"cpus":{"total":1,"free":0},"memory_mb":{"total":1,"free":0},"gpus":{"total":0,'
    b'"free":0}},"largest_nodes":[{"cpus":1,"memory_mb":1,"gpus":0}],"closed":false,"waiting":[{'
    b'"max_cpus":1,"gpu":false,"count":1,"min_age":0.0,"median_age":0.0,"max_age":0.0,"walltime":'
    b'86400},{"max_cpus":2,"gpu":true,"count":}],"ending":[0,0,0,0,0,0,0,0]},"partitions":{"'
)


def pack(text: bytes) -> bytes:
    if len(text) < _SHORT_BYTES:
        return text
    packer = zlib.compressobj(_LEVEL, wbits=_WINDOW_BITS, memLevel=_MEMORY_LEVEL, zdict=_DICTIONARY)
    return packer.compress(text) + packer.flush()


def unpack(body: bytes) -> bytes:
    """Returns the JSON. Format 1 compressed no report, and no zlib stream begins with a brace."""
    if body.startswith(b"{"):
        return body
    try:
        return zlib.decompressobj(zdict=_DICTIONARY).decompress(body)
    except zlib.error as error:
        raise msgspec.DecodeError(f"a report is garbled: {error}") from None
