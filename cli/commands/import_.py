"""`tqlite import`."""

from collections.abc import Sequence
from typing import Any

import click

import tqlite

from .. import options, terminal


def _dtypes(_: click.Context, __: click.Parameter, given: Sequence[str]) -> dict[str, str]:
    pairs = {name: dtype for name, _, dtype in (text.rpartition("=") for text in given)}
    if "" in pairs:
        raise click.BadParameter("write COLUMN=DTYPE, as in ids=int32")
    return pairs


@click.command("import")
@options.store
@click.argument("source", type=click.Path())
@options.format
@click.option(
    "--partition",
    type=options.name,
    help="Where the samples go. Default: where an export or a store had them.",
)
@click.option(
    "--key", metavar="COLUMN", help="The column of keys. Default: `key`, or else each row's number."
)
@click.option(
    "--tag",
    "tags",
    metavar="COLUMN",
    multiple=True,
    help="A column to store as a tag. Repeat it for more.",
)
@click.option(
    "--dtype",
    "dtypes",
    metavar="COLUMN=DTYPE",
    multiple=True,
    callback=_dtypes,
    help="Store a column's numbers in this dtype.",
)
def command(store: str, source: str, **reading: Any) -> None:
    """Put the samples of an export, of another store, or of your own JSON Lines or Parquet file.

    STORE is created if need be. All samples arrive or none: a bad line is named, and changes
    nothing. Columns of numbers, and of lists of numbers, become tensors.

    \b
    Examples:
      tqlite import runs/all rollouts.parquet
      tqlite import data/reviews reviews.jsonl --partition train --key id --tag split
    """
    with tqlite.creating(store) as opened, terminal.progress("importing") as progress:
        count = opened.import_from(source, replace=True, progress=progress, **reading)
    terminal.say(f"imported {terminal.counted(count, 'sample')} into {store}")
