"""`tqlite clear`."""

from array import array
from typing import Any

import click

from tqlite import kv
from tqlite.catalog import queries
from tqlite.engine import scans

from .. import options, terminal


@click.command()
@options.store
@options.partition
@click.argument("keys", type=options.NAME, nargs=-1)
@options.where
@click.option("--all", "everything", is_flag=True, help="Every sample of the partition.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@click.option("--dry-run", is_flag=True, help="Only say how many samples would go.")
def clear(
    store: str,
    partition: str,
    keys: tuple[str, ...],
    where: Any,
    everything: bool,
    yes: bool,
    dry_run: bool,
) -> None:
    """Remove samples, chosen by KEYS, --where or --all.

    With --where or --all it says how many, and asks first. Samples put meanwhile stay.

    \b
    Example:
      tqlite clear runs/today train --where "status == 'failed'"
    """
    if bool(keys) + bool(where) + everything != 1:
        raise click.UsageError("choose samples in exactly one way: KEYS, --where or --all")
    with (options.reading if dry_run else options.writing)(store) as handle:
        part, ids = handle.read(scans.find_partition, partition).id, array("q")
        named = handle.read(queries.by_keys, part, list(dict.fromkeys(keys)))
        for rows in (
            [named] if keys else (page.rows for page in scans.pages(handle, partition, where))
        ):
            ids.extend(rows.ids)
        what = f"{terminal.counted(len(ids), 'sample')} from partition {partition!r}"
        if dry_run:
            terminal.say(f"would remove {what}")
        else:
            if ids and not keys and not yes:
                click.confirm(terminal.safe(f"Remove {what}?"), abort=True)
            count = handle.clear(partition, queries.by_ids, ids)
            terminal.say(
                f"removed {terminal.counted(count, 'sample')} from partition {partition!r}"
            )
        if len(named.keys) < len(set(keys)):
            raise kv.keys_not_found(partition, keys, named.keys)
