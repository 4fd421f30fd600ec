"""`tqlite export` and `tqlite import`."""

import contextlib
import importlib
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click

from tqlite.disk.locks import Pin
from tqlite.engine import directory, info, scans
from tqlite.engine.handle import Handle, real_path

from .. import options, samples, terminal
from ..formats import jsonl, records, stores
from ..samples import Sample

_SUFFIXES = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
    ".pq": "parquet",
}

_format = click.option(
    "--format",
    "kind",
    type=click.Choice(["jsonl", "parquet", "store"]),
    help="Default: by the name's ending; a store if it has none.",
)


def _kind_of(path: str, given: str | None) -> str:
    suffix = os.path.splitext(path.rstrip("/"))[1].lower()
    kind = given or ("store" if directory.is_store(path) or not suffix else _SUFFIXES.get(suffix))
    if kind is None:
        raise click.UsageError(
            f"cannot tell the format of {path!r}; end it in .jsonl or .parquet, or pass --format"
        )
    if kind == "parquet":
        options.require("pyarrow", "parquet")
    return kind


@contextlib.contextmanager
def _scanning(
    path: str,
    partition: str | None,
    where: Any,
    fields: Sequence[str],
    cleared: bool,
    progress: Callable[[int, int], object],
) -> Iterator[Callable[[], Iterator[list[Sample]]]]:
    """A function that yields a store's samples as they are now, as often as it is called."""
    with (
        options.reading(path) as live,
        Pin(live.path),
        contextlib.closing(scans.Frozen(live)) as handle,
    ):
        found = samples.partitions(handle, partition, cleared=cleared)
        samples.check_fields(fields, samples.paths_in(handle, partition, cleared=cleared))
        total = sum(
            totals["samples"] + cleared * totals["cleared_samples"] for totals in found.values()
        )

        def scan() -> Iterator[list[Sample]]:
            done = 0
            for name in found:
                for batch in samples.read(
                    handle, name, scans.pages(handle, name, where, cleared=cleared), fields
                ):
                    yield batch
                    progress(done := done + len(batch), total)

        yield scan


@contextlib.contextmanager
def _target(path: str, source: str) -> Iterator[Handle]:
    """A store to put into. One that is created here is removed again if nothing gets into it."""
    if real_path(path) == real_path(source):
        raise click.UsageError("the source and the target are the same store")
    created = not os.path.lexists(real_path(path))
    try:
        with options.writing(path, create=True) as handle:
            yield handle
    except BaseException:
        if created and directory.is_store(path):
            with options.reading(path) as handle:
                unused = not handle.core.locks.writer_alive() and not handle.read(info.partitions)
            if unused:
                shutil.rmtree(real_path(path))
        raise


@click.command()
@options.store
@options.some_partition
@click.option(
    "--output",
    "-o",
    type=click.Path(),
    required=True,
    help="A .jsonl or .parquet file, or another store to merge into.",
)
@_format
@options.where
@options.fields
@options.cleared
@options.force
def export(
    store: str,
    partition: str | None,
    output: str,
    kind: str | None,
    where: Any,
    fields: tuple[str, ...],
    cleared: bool,
    force: bool,
) -> None:
    """Write samples to JSON Lines, to Parquet, or into another store.

    `tqlite import` returns the same dtypes, shapes and tags. Merging into a store replaces no
    sample without --force.

    \b
    Examples:
      tqlite export runs/today train --cleared --where "step >= 100" --output rollouts.parquet
      tqlite export runs/today --output runs/all
    """
    kind, count = _kind_of(output, kind), 0
    with (
        terminal.progress("exporting") as progress,
        _scanning(store, partition, where, fields, cleared, progress) as scan,
    ):

        def counted() -> Iterator[list[Sample]]:
            nonlocal count
            count = 0
            for batch in scan():
                count += len(batch)
                yield batch

        if kind == "store":
            with _target(output, store) as target:
                stores.put_all(
                    target,
                    (sample for batch in counted() for sample in batch),
                    None if force else _NO_REPLACING,
                )
        else:
            with options.new_file(output, replace=force) as draft:
                if kind == "jsonl":
                    jsonl.write(draft, counted())
                else:
                    from ..formats import parquet

                    parquet.write(draft, counted)
    terminal.say(f"exported {terminal.counted(count, 'sample')} to {output}")


_NO_REPLACING = "pass --force to put over it"
_NUMBERED = "with no key column, rows are keyed by their number; pass --key, or another --partition"


def _dtypes(_: click.Context, __: click.Parameter, given: Sequence[str]) -> dict[str, str]:
    pairs = {name: dtype for name, _, dtype in (text.rpartition("=") for text in given)}
    if "" in pairs or not set(pairs.values()) <= set(records.DTYPES):
        raise click.BadParameter(f"write COLUMN=DTYPE, with one of {', '.join(records.DTYPES)}")
    return pairs


@click.command("import")
@options.store
@click.argument("source", type=click.Path())
@_format
@click.option(
    "--partition",
    type=options.NAME,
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
def import_(
    store: str,
    source: str,
    kind: str | None,
    partition: str | None,
    key: str | None,
    tags: tuple[str, ...],
    dtypes: dict[str, str],
) -> None:
    """Put the samples of an export, of another store, or of your own JSON Lines or Parquet file.

    STORE is created if need be. All samples arrive or none: a bad line is named, and changes
    nothing. Columns of numbers, and of lists of numbers, become tensors.

    \b
    Examples:
      tqlite import runs/all rollouts.parquet
      tqlite import data/reviews reviews.jsonl --partition train --key id --tag split
    """
    os.stat(source)
    kind, reading = _kind_of(source, kind), records.Reading(partition, key, tags, dtypes)
    with terminal.progress("importing") as progress, contextlib.ExitStack() as stack:
        numbered = False
        if kind == "store":
            reading.check_unused(source)
            scan = stack.enter_context(_scanning(source, None, None, (), True, progress))
            placed = (
                (
                    f"partition {s.partition!r}",
                    s if partition is None else s._replace(partition=partition),
                )
                for batch in scan()
                for s in batch
            )
        else:
            numbered, placed = importlib.import_module(f"..formats.{kind}", __package__).read(
                source, reading, progress
            )
        with _target(store, source) as target:
            count = stores.put_all(
                target, stores.without_repeats(source, placed), _NUMBERED if numbered else None
            )
    terminal.say(f"imported {terminal.counted(count, 'sample')} into {store}")
