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
@click.argument(
    "sources", metavar="SOURCE...", nargs=-1, required=True, type=click.Path(allow_dash=True)
)
@click.option(
    "--format",
    type=click.Choice(["jsonl", "json", "csv", "tsv", "parquet", "arrow", "images", "store"]),
    help="Default: by each name's ending, or by the first bytes.",
)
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
@click.option("--force", "replace", is_flag=True, help="Replace the fields that the store has.")
def command(store: str, sources: tuple[str, ...], **reading: Any) -> None:
    """Put the rows of files, folders, patterns or other stores. A SOURCE of - is standard input.

    Files are JSON, CSV, TSV, Parquet or Arrow, compressed or not, or images. STORE is created if
    need be. All rows arrive or none: a bad one is named, and changes nothing. Columns of numbers,
    and of lists of numbers, become tensors.

    \b
    Examples:
      tqlite import runs/all rollouts.parquet
      tqlite import data/web shards/ --partition train
      tqlite import data/reviews reviews.jsonl --partition train --key id --tag split
    """
    with tqlite.creating(store) as opened, terminal.progress("importing") as progress:
        count = opened.import_from(sources, progress=progress, **reading)
    terminal.say(f"imported {terminal.counted(count, 'sample')} into {store}")
