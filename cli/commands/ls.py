"""`tqlite ls`."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import click

import tqlite

from .. import choosing, display, options, terminal
from ..tables import Table

_compact_json = json.JSONEncoder(separators=(",", ":")).encode


@click.command("ls")
@options.store
@options.some_partition
@options.where
@options.sort
@options.limit
@options.cleared
@click.option("--follow", is_flag=True, help="Keep printing samples as they are put or changed.")
@options.as_json
def command(store: str, sort: str | None, follow: bool, as_json: bool, **choice: Any) -> None:
    """List a store's partitions and buffers, or a partition's samples.

    \b
    Examples:
      tqlite ls runs/today
      tqlite ls runs/today train --where "step == 140" --sort "-sum(rewards)" --limit 20
    """
    partition, cleared = choice["partition"], choice["cleared"]
    if follow and sort:
        raise click.UsageError("--follow prints samples as they come, so it cannot --sort")
    if partition is None and (follow or sort):
        raise click.UsageError("--follow and --sort list samples; name a PARTITION")
    if follow:
        with tqlite.open(store, readonly=True) as opened, contextlib.suppress(KeyboardInterrupt):
            _warn_of_unknown_names(opened, partition, choice["where"])
            _list_samples(opened, opened.follow(**choice), as_json, cleared, None)
        return
    with choosing.reading(store, choice) as opened:
        if partition is None:
            _list_partitions(opened, as_json, choice["where"], choice["limit"], cleared)
        elif partition in opened.info()["buffers"].keys() - opened.partitions(cleared=cleared):
            terminal.tell(f"{partition!r} has a buffer, and no committed samples")
        else:
            with opened.scan(fields=(), sort=sort, **choice) as samples:
                _list_samples(opened, samples.batches(), as_json, cleared, sort)


def _warn_of_unknown_names(store: tqlite.Store, partition: str, where: str | None) -> None:
    """It is no error, since what is followed may be yet to come."""
    try:
        with contextlib.suppress(tqlite.KeyNotFoundError):
            store.check_where(partition, where, cleared=True)
    except tqlite.FieldNotFoundError as error:
        terminal.tell(f"so far, {error}")


def _list_samples(
    store: tqlite.Store,
    batches: Iterable[list[tqlite.Sample]],
    as_json: bool,
    cleared: bool,
    sort: str | None,
) -> None:
    columns: list[tuple[str, Callable[[tqlite.Sample], str]]] = [("KEY", lambda each: each.key)]
    if sort and display.sort_name(sort) != "key":
        columns.append((display.sort_name(sort), display.sort_text))
    if cleared:
        columns.append(("KEPT", lambda sample: "yes" if sample.cleared else "no"))
    if store.info()["attempt"] > 1:
        columns.append(("ATTEMPT", lambda sample: str(sample.attempt)))
    columns.append(("TAG", lambda sample: display.tag_text(sample.tag)))
    table = Table(*(heading for heading, _ in columns), "FIELDS")
    for batch in batches:
        # Most samples share their `types` with another.
        distinct = {id(sample.types): sample.types for sample in batch}
        describe = _types_as_json if as_json else _types_as_text
        texts = {which: describe(types) for which, types in distinct.items()}
        if as_json:
            terminal.write(_json_line(each, texts[id(each.types)], cleared, sort) for each in batch)
        else:
            cells = [map(cell, batch) for _, cell in columns]
            table.add(zip(*cells, [texts[id(each.types)] for each in batch], strict=True))


def _types_as_json(types: Mapping[display.FieldPath, tqlite.FieldType]) -> str:
    return terminal.to_json(display.nested({path: each._asdict() for path, each in types.items()}))


def _types_as_text(types: Mapping[display.FieldPath, tqlite.FieldType]) -> str:
    return " ".join(f"{'.'.join(path)}:{display.type_text(each)}" for path, each in types.items())


def _json_line(sample: tqlite.Sample, fields: str, cleared: bool, sort: str | None) -> str:
    key, tag = terminal.to_json(sample.key), _compact_json(sample.as_json()["tag"])
    history = terminal.to_json(display.history(sample, cleared, sort))[1:-1]
    return f'{{"key": {key}, "tag": {tag}, "fields": {fields}, {history}}}'


def _list_partitions(
    store: tqlite.Store, as_json: bool, where: str | None, limit: int | None, cleared: bool
) -> None:
    entries: list[dict[str, Any]] = []
    for name, totals in itertools.islice(store.partitions(cleared=cleared).items(), limit):
        entries.append({"partition": name, **totals})
        if where is not None:
            with store.scan(name, where=where, fields=(), cleared=cleared) as matching:
                entries[-1]["matching"] = matching.count()
    buffers = store.info()["buffers"]
    if as_json:
        entries += [{"partition": name, "buffer": True, **each} for name, each in buffers.items()]
        terminal.write(map(terminal.to_json, entries))
        return
    counts = {"samples": "SAMPLES"} | ({} if where is None else {"matching": "MATCHING"})
    if cleared or any(entry["cleared_samples"] for entry in entries):
        counts["cleared_samples"] = "CLEARED"
    rows = []
    for entry in entries:
        size = terminal.size(entry["bytes"] + cleared * entry["cleared_bytes"])
        numbers = [str(entry[count]) for count in counts]
        rows.append([entry["partition"], *numbers, size, ", ".join(entry["fields"])])
    Table("PARTITION", *counts.values(), "SIZE", "FIELDS").add(rows)
    rows = []
    for name, each in buffers.items():
        fields = [field if isinstance(field, str) else ".".join(field) for field in each["fields"]]
        rows.append(
            [name, str(each["batch_size"]), terminal.size(each["bytes"]), ", ".join(fields)]
        )
    if rows:
        terminal.say("")
        Table("BUFFER", "BATCH SIZE", "SIZE", "FIELDS").add(rows)
