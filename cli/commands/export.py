"""`tqlite export`."""

from typing import Any

import click

from .. import choosing, options, terminal


@click.command("export")
@options.store
@options.some_partition
@options.output(
    required=True,
    metavar="TARGET",
    help="A .jsonl or .parquet file, a store, or - for standard output.",
)
@options.format
@options.where
@options.fields
@options.cleared
@options.force
def command(store: str, output: str, **choice: Any) -> None:
    """Write samples to JSON Lines, to Parquet, or into another store.

    `tqlite import` returns the same dtypes, shapes and tags. Merging into a store replaces no
    sample without --force.

    \b
    Examples:
      tqlite export runs/today train --cleared --where "step >= 100" --output rollouts.parquet
      tqlite export runs/today --output runs/all
    """
    with choosing.reading(store, choice) as opened, terminal.progress("exporting") as progress:
        count = opened.export_to(output, progress=progress, **choice)
    tell = terminal.tell if output == "-" else terminal.say
    tell(f"exported {terminal.counted(count, 'sample')} to {output}")
