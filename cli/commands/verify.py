"""`tqlite verify`."""

import click

import tqlite

from .. import options, terminal


@click.command("verify")
@options.store
@options.as_json
def command(store: str, as_json: bool) -> None:
    """Check the catalog and every key, tag and value, and name what is damaged.

    \b
    Example:
      tqlite verify runs/today
    """
    with tqlite.open(store, readonly=True) as opened, terminal.progress("verifying") as progress:
        problems = opened.verify(progress=progress)
    for problem in problems:
        terminal.say(terminal.to_json(problem._asdict()) if as_json else problem.message)
    if problems:
        raise click.ClickException(f"found {terminal.counted(len(problems), 'problem')}")
    (terminal.tell if as_json else terminal.say)("ok: nothing is damaged")
