"""What the server and the matcher's process tell each other.

A set of jobs is an integer in which bit `i` stands for `jobs[i]`.
"""

import struct

from msgspec import Struct

from glideway.common.htcondor.expressions import Ad

SECONDS_PER_AD = 3  # of CPU time, in one request
SECONDS_PER_SITE = 5  # for all the ads of one site's kinds together
SUSPECT = struct.Struct("I")  # the number of the ad that is being evaluated, from 1; 0 for none


class MatchRequest(Struct):
    """Asks which jobs match which machines: a job's `requirements`, and a machine's `start`."""

    jobs: list[Ad]
    machines: list[Ad]
    owners: list[str] = []  # the site of each machine, if they stand for kinds


class Mismatches(Struct, array_like=True, gc=False):
    """The jobs that one machine does not match."""

    jobs: int = 0
    certain: int = 0  # those that fail a clause which reads no attribute that the machine lacks
    clause: str = ""  # a clause that the first job fails, a certain one if there is any
    of_job: bool = False  # whether that clause is the job's, and not the machine's
    invalid: str = ""  # a clause of the machine that is no ClassAd expression
