"""The command group, and how errors end a command."""

import logging
import os
import sys
from typing import Any

import click

import tqlite

from .commands import (
    clear,
    compact,
    export,
    get,
    import_,
    info,
    ls,
    report,
    run,
    stats,
    status,
    takeover,
    verify,
)
from .terminal import safe


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except BrokenPipeError:  # The reader has seen enough.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(0)
        except tqlite.UsageError as error:
            raise click.UsageError(safe(str(error))) from None
        except (tqlite.TqliteError, OSError, ImportError) as error:
            raise click.ClickException(safe(str(error))) from None


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(tqlite.__version__, prog_name="tqlite")
def main() -> None:
    """Inspect and maintain tqlite stores.

    Exit status: 0 success, 1 something missing or damaged, 2 wrong usage.

    \b
    Example:
      tqlite ls runs/today
    """
    logging.basicConfig(format="%(message)s")


for module in (
    ls,
    get,
    clear,
    info,
    status,
    stats,
    report,
    export,
    import_,
    verify,
    compact,
    takeover,
    run,
):
    main.add_command(module.command)
