"""The table of commands. Each is imported on use, so that none pays for another's imports."""

import logging
import pkgutil
from typing import Any

import click

from glideway.common import VERSION
from glideway.common.errors import GlidewayError
from glideway.common.text import printable

COMMANDS = {
    "demo": "glideway.cli.demo:demo",
    "client": "glideway.cli.client:client",
    "snapshot": "glideway.cli.snapshot:snapshot",
    "report": "glideway.cli.report:report",
    "server": "glideway.cli.server:server",
    "token": "glideway.cli.token:token",
    "backup": "glideway.cli.availability:backup",
    "promote": "glideway.cli.availability:promote",
    "status": "glideway.cli.status:status",
    "rank": "glideway.cli.rank:rank",
    "stop": "glideway.cli.stop:stop",
    "resume": "glideway.cli.stop:resume",
    "demand": "glideway.cli.demand:demand",
    "stats": "glideway.cli.stats:stats",
    "import": "glideway.cli.imports:imports",
    "drain": "glideway.cli.sites:drain",
    "undrain": "glideway.cli.sites:undrain",
    "forget": "glideway.cli.sites:forget",
    "doctor": "glideway.cli.doctor:doctor",
    "local": "glideway.cli.local:local",
    "jobwatch": "glideway.cli.jobwatch:jobwatch",
    "migrate": "glideway.cli.migrate:migrate",
    "backtest": "glideway.cli.backtest.command:backtest",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in COMMANDS:
            from glideway.common.config.loader import suggest

            ctx.fail(f"no command is named {cmd_name!r}; {suggest(cmd_name, COMMANDS)}")
        command: click.Command = pkgutil.resolve_name(COMMANDS[cmd_name])
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except GlidewayError as error:
            raise click.ClickException(printable(str(error))) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="glideway")
def glideway() -> None:
    """Many batch clusters as one pool that can be seen and scheduled.

    New here? Try `glideway demo`.
    """
    # It logs each port scan, and each failed handshake that we explain ourselves.
    logging.getLogger("tornado.general").setLevel(logging.ERROR)


def main() -> None:
    glideway(prog_name="glideway")
