"""`tqlite ls`."""

import contextlib
import functools
import itertools
import json
from collections.abc import Iterable, Mapping
from typing import Any

import click

import tqlite

from .. import display, options, terminal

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
def command(
    store: str, partition: str | None, sort: str | None, follow: bool, as_json: bool, **choice: Any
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
    cleared = choice["cleared"]
    with tqlite.open(store, readonly=True) as opened:
        facts = opened.info()
        show = functools.partial(_list_samples, cleared, as_json, facts["attempt"] > 1)
        if partition is None:
            _list_partitions(opened, as_json, **choice)
        elif follow:
            with contextlib.suppress(KeyboardInterrupt):
                show(opened.follow(partition, **choice))
        elif partition in facts["buffers"].keys() - opened.partitions(cleared=cleared):
            terminal.tell(f"{partition!r} has a buffer, and no committed samples")
        else:
            with opened.scan(partition, fields=(), sort=sort, **choice) as samples:
                show(samples.batches())


def _list_samples(
    cleared: bool, as_json: bool, with_attempts: bool, batches: Iterable[list[tqlite.Sample]]
) -> None:
    def row(sample: tqlite.Sample, fields: str) -> list[str]:
        attempt = [str(sample.attempt)] if with_attempts else []
        return [display.title(sample), *attempt, display.tag_text(sample.tag), fields]

    table = terminal.Table("KEY", *(["ATTEMPT"] if with_attempts else []), "TAG", "FIELDS")
    for batch in batches:
        # Most samples share their `types` with another.
        distinct = {id(sample.types): sample.types for sample in batch}
        describe = _types_as_json if as_json else _types_as_text
        texts = {which: describe(types) for which, types in distinct.items()}
        if as_json:
            terminal.write(_json_line(each, texts[id(each.types)], cleared) for each in batch)
        else:
            table.add(row(each, texts[id(each.types)]) for each in batch)


def _types_as_json(types: Mapping[display.FieldPath, tqlite.FieldType]) -> str:
    return terminal.to_json(display.nested({path: each._asdict() for path, each in types.items()}))


def _types_as_text(types: Mapping[display.FieldPath, tqlite.FieldType]) -> str:
    return " ".join(f"{'.'.join(path)}:{display.type_text(each)}" for path, each in types.items())


def _json_line(sample: tqlite.Sample, fields: str, cleared: bool) -> str:
    key, tag = terminal.to_json(sample.key), _compact_json(sample.as_json()["tag"])
    history = terminal.to_json(display.history(sample, cleared))[1:-1]
    return f'{{"key": {key}, "tag": {tag}, "fields": {fields}, {history}}}'


def _list_partitions(
    store: tqlite.Store, as_json: bool, where: str | None, limit: int | None, cleared: bool
) -> None:
    entries: list[dict[str, Any]] = []
    for name, totals in itertools.islice(store.partitions(cleared=cleared).items(), limit):
        entries.append({"partition": name, **totals})
        if where is not None:
            entries[-1]["matching"] = store.scan(
                name, where=where, fields=(), cleared=cleared
            ).count()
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
    terminal.Table("PARTITION", *counts.values(), "SIZE", "FIELDS").add(rows)
    rows = []
    for name, each in buffers.items():
        fields = [field if isinstance(field, str) else ".".join(field) for field in each["fields"]]
        rows.append(
            [name, str(each["batch_size"]), terminal.size(each["bytes"]), ", ".join(fields)]
        )
    if rows:
        terminal.say("")
        terminal.Table("BUFFER", "BATCH SIZE", "SIZE", "FIELDS").add(rows)
