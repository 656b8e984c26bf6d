"""The handler of the rank form."""

from glideway.common.messages.ranking import RankCall
from glideway.server.dashboard.base import ReaderPage
from glideway.server.dashboard.rank.form import FIELDS, read_form
from glideway.server.statistics.rules import place_of

_MOST_SHOWN = 50


class RankPage(ReaderPage):
    """`/rank`: ranks the job that the form describes, as a dry run."""

    async def get(self) -> None:
        settings, router = self.dashboard.settings, self.dashboard.router
        given = {name: self.get_query_argument(name, "") for name in [*FIELDS, "store"]}
        form, stores = read_form(given), list(settings.object_stores)
        job, known = form.job(), self.dashboard.sites.known()

        def site_of(name: str) -> str | None:
            """A destination without a client has no page."""
            site = place_of(name, settings.destinations)[0]
            return site if site in known else None

        await self.render(
            "rank.html",
            fields={name: each for name, each in FIELDS.items() if name != "data" or stores},
            given=given,
            form=form,
            stores=stores,
            ranking=None if form.errors else router.answer(RankCall(job, dry_run=True)),
            caveats=lambda name: router.caveats(name, job),
            most=_MOST_SHOWN,
            site_of=site_of,
        )
