"""The form that asks where a job would go."""

from collections.abc import Callable
from typing import TypeVar

from glideway.common.config.units import parse_duration, parse_size
from glideway.common.messages.fields import MAX_TOOL
from glideway.common.messages.ranking import Dataset, JobQuery, RankCall
from glideway.server.dashboard.base import ReaderPage
from glideway.server.statistics.rules import place_of

T = TypeVar("T")
_MOST_SHOWN = 50


class RankPage(ReaderPage):
    """`/rank`: ranks the job that the form describes, as a dry run."""

    async def get(self) -> None:
        self._errors: dict[str, str] = {}
        data = self._field("data", parse_size)
        job = JobQuery(
            tool_id=self._field("tool", lambda text: text[:MAX_TOOL]),
            cpus=self._field("cpus", _count),
            memory_mb=self._field("memory", parse_size),
            gpus=self._field("gpus", _count),
            walltime=self._field("walltime", parse_duration),
            datasets=[Dataset(self._field("store", str), data << 20)] if data else None,
        )
        ranking = (
            None if self._errors else self.dashboard.router.answer(RankCall(job, dry_run=True))
        )
        await self.render(
            "rank.html",
            given=lambda name: self.get_query_argument(name, ""),
            errors=self._errors,
            stores=list(self.dashboard.settings.object_stores),
            ranking=ranking,
            most=_MOST_SHOWN,
            site_of=self._site_of,
        )

    def _site_of(self, name: str) -> str:
        return place_of(name, self.dashboard.settings.destinations)[0]

    def _field(self, name: str, parse: Callable[[str], T]) -> T | None:
        """Returns a field's value. If it is empty or invalid returns None, and notes any error."""
        try:
            return parse(text) if (text := self.get_query_argument(name, "")) else None
        except ValueError as error:
            self._errors[name] = str(error)
            return None


def _count(text: str) -> int:
    if not text.isdecimal() or len(text) > 9:
        raise ValueError(f"{text!r} is not a whole number")
    return int(text)
