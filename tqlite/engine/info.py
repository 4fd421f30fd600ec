"""What a store holds, from totals that cost the same for any number of samples."""

from typing import Any

from tqlite.catalog import queries, tables
from tqlite.catalog.connection import Database
from tqlite.catalog.queries import Usage
from tqlite.engine import buffer_files
from tqlite.engine.checkpoints import KIND
from tqlite.engine.handle import Handle
from tqlite.values.names import shown


def sample_count(db: Database, *, cleared: bool = False) -> int:
    return sum(used.samples for used in queries.usage(db) if used.cleared == cleared)


def _totals(usage: list[Usage]) -> dict[str, int]:
    live, kept = ([used for used in usage if used.cleared == flag] for flag in (0, 1))
    return {
        "samples": sum(used.samples for used in live),
        "bytes": sum(used.stored for used in live),
        "cleared_samples": sum(used.samples for used in kept),
        "cleared_bytes": sum(used.stored for used in kept),
    }


def partitions(db: Database, *, cleared: bool = False) -> dict[str, dict[str, Any]]:
    """Counts, sizes and fields. With `cleared`, also what only cleared samples have."""
    by_partition: dict[int, list[Usage]] = {}
    for used in queries.usage(db):
        by_partition.setdefault(used.part, []).append(used)
    found = {}
    for partition in queries.partitions(db):
        if partition.listed or cleared:
            own = by_partition.get(partition.id, [])
            layouts = [
                used.layout for used in own if used.samples and (cleared or not used.cleared)
            ]
            fields = sorted({name for layout in layouts for name in layout.names})
            found[partition.name] = {**_totals(own), "fields": fields}
    return found


def buffers(db: Database) -> dict[str, dict[str, Any]]:
    return {
        partition: {
            "batch_size": list(found.batch_size),
            "fields": [shown(field.path) for field in sorted(found.fields)],
            "bytes": sum(map(found.size, found.fields)),
        }
        for partition, found in buffer_files.records(db).items()
    }


def info(handle: Handle) -> dict[str, Any]:
    def read(db: Database) -> dict[str, Any]:
        state, usage = queries.state(db), queries.usage(db)
        count, size, live = queries.segment_totals(db)
        setting = queries.parse_json(state.compression)
        totals = _totals(usage)
        return {
            "path": handle.path,
            "format": tables.FORMAT,
            "samples": totals["samples"],
            "cleared_samples": totals["cleared_samples"],
            "live_bytes": totals["bytes"],
            "cleared_bytes": totals["cleared_bytes"],
            "dead_bytes": size - live,
            "raw_bytes": sum(used.raw for used in usage),
            "catalog_bytes": queries.size(db),
            "segments": count,
            "compression": dict.fromkeys(setting, "zstd")
            if isinstance(setting, list)
            else "zstd"
            if setting
            else None,
            "keep_cleared": bool(state.keep_cleared),
            "partitions": partitions(db),
            "views": {name: view["partition"] for name, view in queries.notes(db, "view").items()},
            "buffers": buffers(db),
            "checkpoint": (queries.note(db, KIND, "") or {}).get("metadata"),
        }

    host = handle.core.host
    owner = host.owner() if host.shared else None
    writer = {"active": handle.core.locks.writer_alive()}
    if owner:
        writer |= {"host": owner["name"], "pid": owner["pid"], "closed": owner["closed"]}
    disk = "shared" if host.shared and host.mount.local else host.mount.kind
    return handle.read(read) | {
        "disk": disk,
        "writer": writer,
        "publication_age": host.publication_age(),
    }
