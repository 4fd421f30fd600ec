"""What a store holds, from totals that cost the same for any number of samples."""

from typing import Any, Literal, TypedDict

from tqlite.catalog import reads
from tqlite.catalog.connection import Database
from tqlite.engine import buffer_files, checkpoints
from tqlite.engine.engine import Handle
from tqlite.values.names import FieldPath, shown


class PartitionInfo(TypedDict):
    """Its live and its kept samples, the stored bytes of each, and the names of their fields."""

    samples: int
    bytes: int
    cleared_samples: int
    cleared_bytes: int
    fields: list[str]


class BufferInfo(TypedDict):
    batch_size: list[int]
    fields: list[str | FieldPath]
    bytes: int


class StoreInfo(TypedDict):
    """What `Store.info` returns. Sizes are as stored, but for `raw_bytes`. They count a value for
    each sample that has it, and `shared_bytes` is how much of that takes no space."""

    path: str
    format: int
    samples: int
    cleared_samples: int
    live_bytes: int
    cleared_bytes: int
    dead_bytes: int
    shared_bytes: int
    raw_bytes: int
    catalog_bytes: int
    segments: int
    compression: Literal["zstd"] | dict[str, str] | None
    keep_cleared: bool
    partitions: dict[str, PartitionInfo]
    views: dict[str, str]
    buffers: dict[str, BufferInfo]
    checkpoint: dict[str, Any] | None
    disk: str
    writer: dict[str, str | int | None]
    publication_age: float | None
    samples_ever: int
    commits: int
    attempt: int
    running: bool


def sample_count(db: Database) -> int:
    return sum(used.samples for used in reads.usage(db) if not used.kept)


def _summed(usage: list[reads.Usage], *, kept: bool) -> PartitionInfo:
    schemas = [used.schema for used in usage if used.samples and (kept or not used.kept)]
    return {
        "samples": sum(used.samples for used in usage if not used.kept),
        "bytes": sum(used.stored for used in usage if not used.kept),
        "cleared_samples": sum(used.samples for used in usage if used.kept),
        "cleared_bytes": sum(used.stored for used in usage if used.kept),
        "fields": sorted({name for schema in schemas for name in schema.names}),
    }


def partitions(db: Database, kept: bool = False) -> dict[str, PartitionInfo]:
    """With `kept`, also the partitions and fields that only kept samples have."""
    usage: dict[int, list[reads.Usage]] = {}
    for used in reads.usage(db):
        usage.setdefault(used.part, []).append(used)
    chosen = reads.chosen_partitions(db, None, kept=kept)
    return {each.name: _summed(usage.get(each.id, []), kept=kept) for each in chosen}


def _buffer(buffer: buffer_files.Record) -> BufferInfo:
    return {
        "batch_size": list(buffer.batch_size),
        "fields": [shown(field.path) for field in sorted(buffer.fields)],
        "bytes": sum(map(buffer.size, buffer.fields)),
    }


def _compression(state: reads.State) -> Literal["zstd"] | dict[str, str] | None:
    setting = reads.parse_json(state.compression)
    if isinstance(setting, list):
        return dict.fromkeys(setting, "zstd")
    return "zstd" if setting else None


def info(handle: Handle) -> StoreInfo:
    host = handle.engine.host
    writer: dict[str, Any] = {"active": handle.engine.locks.writer_alive()}
    if host.shared and (owner := host.owner()):
        writer |= {"host": owner["name"], "pid": owner["pid"], "closed": owner["closed"]}
    publication_age, running = host.publication_age(), handle.engine.locks.attempt_alive()

    def read(db: Database) -> StoreInfo:
        state, usage = reads.state(db), reads.usage(db)
        segments = reads.segment_totals(db)
        totals = _summed(usage, kept=False)
        return {
            "path": handle.path,
            "format": db.format,
            "samples": totals["samples"],
            "cleared_samples": totals["cleared_samples"],
            "live_bytes": totals["bytes"],
            "cleared_bytes": totals["cleared_bytes"],
            "dead_bytes": segments.size - segments.occupied,
            "shared_bytes": segments.saved,
            "raw_bytes": sum(used.raw for used in usage),
            "catalog_bytes": reads.size(db),
            "segments": segments.segments,
            "compression": _compression(state),
            "keep_cleared": bool(state.keep_cleared),
            "partitions": partitions(db),
            "views": {name: view["partition"] for name, view in reads.notes(db, "view").items()},
            "buffers": {name: _buffer(each) for name, each in buffer_files.records(db).items()},
            "checkpoint": (reads.note(db, checkpoints.KIND, "") or {}).get("metadata"),
            "disk": "shared" if host.shared and host.mount.local else host.mount.kind,
            "writer": writer,
            "publication_age": publication_age,
            "samples_ever": state.next_sample,
            "commits": state.version,
            "attempt": state.attempt,
            "running": running,
        }

    return handle.read(read)
