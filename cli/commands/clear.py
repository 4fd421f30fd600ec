"""`tqlite clear`."""

import click

import tqlite

from .. import options, terminal


@click.command("clear")
@options.store
@options.partition
@click.argument("keys", type=options.name, nargs=-1)
@options.where
@click.option("--all", "everything", is_flag=True, help="Every sample of the partition.")
@options.yes
@click.option("--dry-run", is_flag=True, help="Only say how many samples would go.")
def command(
    store: str,
    partition: str,
    keys: tuple[str, ...],
    where: str | None,
    everything: bool,
    yes: bool,
    dry_run: bool,
) -> None:
    """Remove samples, chosen by KEYS, --where or --all.

    With --where or --all it says how many, and asks first. Samples put or changed meanwhile stay.

    \b
    Example:
      tqlite clear runs/today train --where "status == 'failed'"
    """
    if bool(keys) + (where is not None) + everything != 1:
        raise click.UsageError("choose samples in exactly one way: KEYS, --where or --all")
    with tqlite.open(store, readonly=dry_run, create=False) as opened:
        opened.check_where(partition, where)
        not_found = None
        try:
            chosen = opened.scan(partition, keys=sorted(set(keys)) or None, where=where, fields=())
        except tqlite.KeyNotFoundError as error:  # The others are still removed.
            not_found = error
            chosen = opened.scan(partition, keys=sorted(set(keys)), fields=(), missing="skip")

        def what(count: int) -> str:
            return f"{terminal.counted(count, 'sample')} from partition {partition!r}"

        if dry_run:
            terminal.say(f"would remove {what(chosen.count())}")
        else:
            if not (keys or yes) and (count := chosen.count()):
                click.confirm(terminal.safe(f"Remove {what(count)}?"), abort=True)
            terminal.say(f"removed {what(chosen.clear())}")
        if not_found:
            raise not_found
