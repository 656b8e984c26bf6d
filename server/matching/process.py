"""Runs the matcher in a child process, and sets aside the ads that it dies of."""

import asyncio
import contextlib
import os
import subprocess
import tempfile
import time
from collections.abc import Sequence

import msgspec

from glideway.common.errors import SchedulerError
from glideway.common.htcondor.child import module_command
from glideway.common.htcondor.expressions import Ad
from glideway.server.matching.messages import SUSPECT, MatchRequest, Mismatches

COMMAND = module_command("glideway.server.matching.child")
TIMEOUT_SECONDS = 120
SET_ASIDE_SECONDS = 6 * 3600
TOO_COSTLY = "its expressions take too much time or memory to evaluate"
_MAX_ANSWER = 1 << 30
_NO_MATCH = {"requirements": "false", "start": "false"}


class CostlySiteError(Exception):
    """The matcher died of the ads of one site's kinds."""

    def __init__(self, site: str) -> None:
        self.site = site


class MatcherProcess:
    """The server's handle on the matcher. The process starts when it is first needed."""

    def __init__(self) -> None:
        self._process: asyncio.subprocess.Process | None = None
        self._suspect = tempfile.TemporaryFile()  # noqa: SIM115  # `close` closes it
        self._set_aside: dict[bytes, float] = {}  # ads, each with the time of its next chance
        self._busy = asyncio.Lock()

    def is_too_costly(self, ad: Ad) -> bool:
        """Whether an ad has been set aside, so that it matches nothing."""
        return bool(self._set_aside) and msgspec.json.encode(ad) in self._set_aside

    async def match(
        self, jobs: list[Ad], machines: list[Ad], owners: Sequence[str] = ()
    ) -> list[Mismatches]:
        """Returns, for each machine, the jobs that it does not match. Raises SchedulerError.

        If `owners` has each machine's site, a costly machine raises CostlySiteError instead of
        being set aside, so that the other sites need not wait while more are found.
        """
        if not machines:
            return []
        async with self._busy:
            now = time.monotonic()
            self._set_aside = {ad: until for ad, until in self._set_aside.items() if until > now}
            try:
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    while not (answer := await self._ask(jobs, machines, owners)):
                        if (index := self._culprit()) >= len(jobs) and owners:
                            raise CostlySiteError(owners[index - len(jobs)])
                        ad = msgspec.json.encode([*jobs, *machines][index])
                        self._set_aside[ad] = time.monotonic() + SET_ASIDE_SECONDS
            except TimeoutError:
                raise SchedulerError(f"matching took more than {TIMEOUT_SECONDS} s") from None
            except OSError as error:
                raise SchedulerError(f"cannot start the matcher: {error.strerror}") from None
            return msgspec.json.decode(answer, type=list[Mismatches])

    async def close(self) -> None:
        await self._end()
        self._suspect.close()

    async def _ask(self, jobs: list[Ad], machines: list[Ad], owners: Sequence[str]) -> bytes | None:
        """The matcher's answer, or None if it died."""
        if not self._process or self._process.returncode is not None:
            os.pwrite(descriptor := self._suspect.fileno(), SUSPECT.pack(0), 0)
            self._process = await asyncio.create_subprocess_exec(
                *COMMAND,
                str(descriptor),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[descriptor],
                limit=_MAX_ANSWER,
            )
        assert self._process.stdin and self._process.stdout
        jobs, machines = (
            [_NO_MATCH if self.is_too_costly(ad) else ad for ad in ads] for ads in (jobs, machines)
        )
        request = MatchRequest(jobs, machines, list(owners))
        answer = b""
        try:
            self._process.stdin.write(msgspec.json.encode(request) + b"\n")
            answer = await self._process.stdout.readline()
        finally:
            if not answer.endswith(b"\n"):  # also when cancelled: its answer would come too late
                await self._end()
        return answer if self._process else None

    def _culprit(self) -> int:
        """The index of the ad that the matcher died of, among the jobs and then the machines."""
        [number] = SUSPECT.unpack(os.pread(self._suspect.fileno(), SUSPECT.size, 0))
        if not number:
            raise SchedulerError("the matcher's process died; the server's log may say why")
        return int(number) - 1

    async def _end(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.communicate()
