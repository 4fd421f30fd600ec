"""`tqlite ls`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import click

from tqlite.catalog import queries
from tqlite.disk.locks import Pin
from tqlite.disk.segments import SHAPE
from tqlite.engine import info, scans, waiting
from tqlite.engine.handle import Handle
from tqlite.engine.scans import Page
from tqlite.values import tags
from tqlite.values.layouts import OBJECT
from tqlite.values.names import nest

from .. import arrays, options, samples, terminal
from ..display import dotted, plain_tag, tag_text, type_text


@click.command()
@options.store
@options.some_partition
@options.where
@options.sort
@options.limit
@options.cleared
@click.option("--follow", is_flag=True, help="Keep printing samples as they are put or changed.")
@options.as_json
def ls(
    store: str,
    partition: str | None,
    where: Any,
    sort: str | None,
    limit: int | None,
    cleared: bool,
    follow: bool,
    as_json: bool,
) -> None:
    """List a store's partitions and buffers, or a partition's samples.

    \b
    Examples:
      tqlite ls runs/today
      tqlite ls runs/today train --where "step == 140" --sort -reward --limit 20
    """
    if follow and sort:
        raise click.UsageError("--follow prints samples as they come, so it cannot --sort")
    if partition is None and (follow or sort):
        raise click.UsageError("--follow and --sort list samples; name a PARTITION")
    with options.reading(store) as handle:
        if partition is None:
            _list_partitions(handle, where, limit, cleared, as_json)
            return
        if (
            partition in handle.read(info.buffers)
            and not follow
            and partition not in samples.partitions(handle, None, cleared=cleared)
        ):
            terminal.tell(f"{partition!r} has a buffer, and no committed samples")
            return
        if follow:
            pages = samples.limited(_followed(handle, partition, where, cleared), limit)
        else:
            pages = samples.chosen(handle, partition, where, sort, limit, cleared=cleared)
        table = terminal.Table("KEY", "TAG", "FIELDS")
        with (
            Pin(handle.path) if sort else contextlib.nullcontext(),
            contextlib.suppress(*[KeyboardInterrupt] * follow),
        ):
            for page in pages:
                if as_json:
                    terminal.write(_json_lines(page, cleared))
                else:
                    table.add(_table_rows(page))


def _followed(handle: Handle, partition: str, where: Any, cleared: bool) -> Iterator[Page]:
    seen = 0

    def newer() -> int | None:
        version = handle.read(queries.version)
        return version if version != seen else None

    while True:
        version = waiting.until(handle, newer, None, "a change")
        yield from scans.pages(
            handle, partition, where, cleared=cleared, commits=(seen + 1, version)
        )
        seen = version


def _described(page: Page, describe: Any) -> list[str]:
    """Each sample's fields as text. Most samples have shapes that another has, and share
    its text."""
    texts = [""] * len(page.rows.keys)
    for layout, positions, matrix in page.rows.table().groups:
        words = [
            at
            for _, place in layout.places.values()
            for at in range(place.start + SHAPE, place.stop)
        ]
        known: dict[tuple[int, ...], str] = {}
        for at, dims in zip(
            range(len(texts)) if positions is None else positions.tolist(),
            map(tuple, matrix[:, words].tolist()),
            strict=True,
        ):
            if dims not in known:
                each = iter(dims)
                known[dims] = describe(
                    {f.path: (f.dtype, [next(each) for _ in range(f.rank)]) for f in layout.fields}
                )
            texts[at] = known[dims]
    return texts


def _json_lines(page: Page, cleared: bool) -> Iterator[str]:
    def describe(fields: dict[Any, Any]) -> str:
        return terminal.to_json(
            nest(
                {
                    path: {
                        "dtype": arrays.element(dtype),
                        "shape": None if dtype == OBJECT else shape,
                    }
                    for path, (dtype, shape) in fields.items()
                }
            )
        )

    rows = page.rows
    for number, key, tag, fields in zip(
        rows.numbers,
        rows.keys,
        tags.encode(list(map(plain_tag, tags.decode(rows.tags)))),
        _described(page, describe),
        strict=True,
    ):
        state = f', "cleared": {"true" if number in page.cleared else "false"}' if cleared else ""
        yield f'{{"key": {terminal.to_json(key)}, "tag": {tag}, "fields": {fields}{state}}}'


def _table_rows(page: Page) -> Iterator[list[str]]:
    def describe(fields: dict[Any, Any]) -> str:
        return " ".join(f"{dotted(path)}:{type_text(*typed)}" for path, typed in fields.items())

    rows = page.rows
    for number, key, tag, fields in zip(
        rows.numbers, rows.keys, tags.decode(rows.tags), _described(page, describe), strict=True
    ):
        yield [key + (" (cleared)" if number in page.cleared else ""), tag_text(tag), fields]


def _list_partitions(
    handle: Handle, where: Any, limit: int | None, cleared: bool, as_json: bool
) -> None:
    found = dict(list(samples.partitions(handle, None, cleared=cleared).items())[:limit])
    buffers = handle.read(info.buffers)
    for name, totals in found.items() if where else ():
        totals["matching"] = sum(
            len(page.rows.keys) for page in scans.pages(handle, name, where, cleared=cleared)
        )
    if as_json:
        entries = [{"partition": name, **totals} for name, totals in found.items()]
        entries += [
            {"partition": name, "buffer": True, **totals} for name, totals in buffers.items()
        ]
        terminal.write(map(terminal.to_json, entries))
        return
    counts = {"samples": "SAMPLES"} | ({"matching": "MATCHING"} if where else {})
    if cleared or any(totals["cleared_samples"] for totals in found.values()):
        counts["cleared_samples"] = "KEPT"
    terminal.Table("PARTITION", *counts.values(), "SIZE", "FIELDS").add(
        [
            name,
            *(str(totals[count]) for count in counts),
            terminal.size(totals["bytes"] + cleared * totals["cleared_bytes"]),
            ", ".join(totals["fields"]),
        ]
        for name, totals in found.items()
    )
    if buffers:
        terminal.say("")
        terminal.Table("BUFFER", "BATCH SIZE", "SIZE", "FIELDS").add(
            [
                name,
                str(own["batch_size"]),
                terminal.size(own["bytes"]),
                ", ".join(f if isinstance(f, str) else dotted(f) for f in own["fields"]),
            ]
            for name, own in buffers.items()
        )
