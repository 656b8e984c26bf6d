"""The table of commands. Each is imported only when it is run, which keeps the start fast."""

import logging
import pkgutil
from typing import Any

import click

from glideway.common import VERSION
from glideway.common.errors import GlidewayError
from glideway.common.text import printable

COMMANDS = {
    "demo": "glideway.cli.demo.command:demo",
    "client": "glideway.cli.commands.client:client",
    "snapshot": "glideway.cli.commands.snapshot:snapshot",
    "report": "glideway.cli.commands.report:report",
    "server": "glideway.cli.commands.server:server",
    "token": "glideway.cli.commands.token:token",
    "backup": "glideway.cli.commands.backup:backup",
    "move-database": "glideway.cli.commands.move_database:move_database",
    "promote": "glideway.cli.commands.promote:promote",
    "status": "glideway.cli.commands.status:status",
    "rank": "glideway.cli.commands.rank:rank",
    "stop": "glideway.cli.commands.stop:stop",
    "retire": "glideway.cli.commands.stop:retire",
    "resume": "glideway.cli.commands.stop:resume",
    "budget": "glideway.cli.commands.budget:budget",
    "demand": "glideway.cli.commands.demand:demand",
    "why": "glideway.cli.commands.why:why",
    "usage": "glideway.cli.usage.command:usage",
    "resend": "glideway.cli.usage.command:resend",
    "stats": "glideway.cli.commands.stats:stats",
    "import": "glideway.cli.commands.imports:imports",
    "drain": "glideway.cli.commands.drain:drain",
    "undrain": "glideway.cli.commands.drain:undrain",
    "forget": "glideway.cli.commands.forget:forget",
    "doctor": "glideway.cli.commands.doctor:doctor",
    "local": "glideway.cli.commands.local:local",
    "jobwatch": "glideway.cli.commands.jobwatch:jobwatch",
    "migrate": "glideway.cli.commands.migrate:migrate",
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
    # Tornado would log each port scan, and each failed handshake that we explain ourselves.
    logging.getLogger("tornado.general").setLevel(logging.ERROR)


def main() -> None:
    glideway(prog_name="glideway")
