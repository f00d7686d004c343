"""The command line. Commands import their work inside the call, so that `--help` stays quick."""

import io
import sys
from importlib import import_module
from typing import NoReturn

import click

from loadbench import __version__
from loadbench.cli.console import notify
from loadbench.util.errors import (
    LoadbenchError,
    Terminated,
    UsageError,
    UserCodeError,
    os_error_text,
    unknown,
)
from loadbench.util.redact import redacted

COMMANDS = (
    "profile",
    "sweep",
    "run",
    "report",
    "compare",
    "doctor",
    "verify",
    "shard",
    "scale",
    "manifest",
    "setup",
)


class _Commands(click.Group):
    """Each command is the function of its own name in the module of its own name."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            if ctx.resilient_parsing:
                return None
            raise unknown("command", cmd_name, COMMANDS)
        command: click.Command = getattr(import_module(f"{__name__}.{cmd_name}"), cmd_name)
        return command


@click.group(
    cls=_Commands,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="loadbench")
@click.pass_context
def cli(ctx: click.Context) -> None:
    """Find what limits PyTorch image training, and the cheapest change that fixes it.

    \b
    Start with:
      loadbench profile train.py --your --arguments
      loadbench sweep imagenet/
    """
    if ctx.invoked_subcommand is None:
        click.echo(ctx.get_help())


def main(args: list[str] | None = None) -> None:
    """Run a command. An error that the user can mend is one line, never a traceback."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Some consoles and locales have no × or –.
            stream.reconfigure(errors="replace")
    words = args or sys.argv[1:]  # `--nproc` hands them on to the ranks.
    try:
        sys.exit(cli.main(args, prog_name="loadbench", standalone_mode=False, obj=words))
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except click.Abort as error:
        if isinstance(error.__cause__, Terminated):
            _fail("terminated.", 143)
        _fail("interrupted.", 130)
    except UsageError as error:
        _fail(str(error), 2)
    except LoadbenchError as error:
        if isinstance(error, UserCodeError) and error.traceback:
            notify(error.traceback)
        _fail(str(error), 1)
    except OSError as error:
        _fail(os_error_text(error), 1)


def _fail(message: str, status: int) -> NoReturn:
    line = " ".join(part.strip() for part in message.splitlines())
    notify(f"Error: {redacted(line)}")
    sys.exit(status)
