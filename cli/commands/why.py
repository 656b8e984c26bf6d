"""`glideway why`."""

from collections.abc import Iterator
from pathlib import Path

import click
from rich.console import Group, RenderableType

from glideway.cli import options, output, tables
from glideway.cli.remote import ask_patiently
from glideway.common.errors import GlidewayError, RpcError
from glideway.common.messages.why import Why, WhyQuery
from glideway.common.text import some_of
from glideway.server.why.answers import describe_job, group_reasons

_METHOD_NOT_FOUND = -32601


@click.command()
@click.argument("job_id")
@options.calls_server
@click.option("--all", "every", is_flag=True, help="Give each site and kind a row of its own.")
@options.as_json
def why(job_id: str, config: Path | None, every: bool, as_json: bool, **flags: object) -> None:
    """Say why a job of the pool is idle, site by site.

    JOB_ID is 12.0, 12 for the cluster's first idle job, or SCHEDD#12.0. Needs a reader's token.
    """
    query = WhyQuery(job_id.encode(errors="replace").decode())
    try:
        answer = ask_patiently(config, flags, "why", query, Why)
    except RpcError as error:
        if error.code != _METHOD_NOT_FOUND:
            raise
        raise GlidewayError("the server is too old for `glideway why`; upgrade it") from None
    if as_json:
        output.print_json(answer)
    else:
        tables.show(Group(*view(answer, every=every)))


def view(answer: Why, *, every: bool) -> Iterator[RenderableType]:
    """The answer for people. Kinds with the same reason share a row, unless `every` is set."""
    yield tables.plain(describe_job(answer), "bold")
    yield tables.plain(answer.summary)
    labels = {True: tables.plain("yes", "green"), False: tables.plain("no", "red")}
    groups, hidden = group_reasons(answer, every=every)
    rows = [(some_of(each.names), labels[each.can_run], each.reason) for each in groups]
    if rows:
        yield from ("", tables.simple_table(["Site/kind", "Can run", "Reason"], rows))
    if hidden:
        yield tables.plain(f"{hidden} more have other reasons; --all shows them")
    yield from (tables.plain(f"Note: {note}", "yellow") for note in answer.notes)
