"""`tqlite takeover`."""

import click

import tqlite

from .. import options, terminal


@click.command("takeover")
@options.store
@options.yes
def command(store: str, yes: bool) -> None:
    """Declare the writing host of a shared disk dead, so that another may write.

    Only needed after a crash on a filesystem whose locks do not reach all hosts.

    \b
    Example:
      tqlite takeover /shared/runs/today
    """
    with tqlite.open(store, create=False) as opened:
        writer = opened.info()["writer"]
        if "host" in writer and not writer["closed"] and not yes:
            question = f"Has process {writer['pid']} on host {writer['host']!r} stopped for good?"
            click.confirm(terminal.safe(question), abort=True)
        opened.take_over()
    terminal.say("any host may write now")
