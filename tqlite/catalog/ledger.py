"""Counting the live bytes of segments and the samples of schemas, as rows come and go."""

from collections.abc import Iterable, Sequence

from tqlite.catalog import reads, sharing
from tqlite.catalog.connection import Database
from tqlite.catalog.tables import KEPT
from tqlite.errors import DiskError
from tqlite.values.batch import ID_MASK, Batch
from tqlite.values.schema import Schema


class Ledger:
    """The sum of one transaction's changes. Every row that is written or deleted passes here."""

    def __init__(self, version: int = 0, *, counts_sharing: bool = False) -> None:
        self._version, self._counts_sharing = version, counts_sharing
        self._uses = sharing.Uses()
        self._declared: set[tuple[int, bool, Schema]] = set()
        self._ids = ID_MASK, 0
        # By partition, whether kept, and schema: samples, stored bytes and raw bytes.
        self._totals: dict[tuple[int, bool, Schema], list[int]] = {}
        self._live: dict[int, int] = {}
        self._ends: dict[int, tuple[int, int]] = {}
        self.emptied = False  # Whether `write` left a segment with nothing live.

    def count(self, table: str, batch: Batch, sign: int) -> None:
        if self._counts_sharing:
            for place in sharing.places_in(batch):
                self._uses[place] += sign
        for schema, _, matrix in batch.groups:
            total = self._totals.setdefault((batch.partition.id, table == KEPT, schema), [0, 0, 0])
            total[0] += sign * len(matrix)
            if not schema.fields:
                continue
            total[2] += sign * schema.packing.raw_bytes(matrix, schema.itemsizes)
            for segment, size in schema.packing.stored_bytes(matrix):
                self._live[segment] = self._live.get(segment, 0) + sign * size
                total[1] += sign * size

    def share(self, db: Database, values: Iterable[sharing.Shared]) -> None:
        """Before any row names them."""
        self._counts_sharing |= sharing.add(db, values)

    def repeat(self, db: Database, repeats: Iterable[sharing.Repeat]) -> None:
        """Before the rows that repeat them are written."""
        self._write_uses(db)
        self._counts_sharing = True
        for repeat in repeats:
            sharing.add_repeat(db, repeat)

    def _write_uses(self, db: Database) -> None:
        if self._uses:
            sharing.count(db, self._uses)
            self._uses.clear()

    def appended(self, segment: int, end: int, *, synced: bool) -> None:
        size, safe = self._ends.get(segment, (0, 0))
        self._ends[segment] = max(size, end), max(safe, end if synced else 0)

    def used_by(self, numbers: Sequence[int]) -> None:
        """The rows, all of one partition, that were given values in the segments appended to."""
        first, last = self._ids
        self._ids = min(first, min(numbers) & ID_MASK), max(last, max(numbers) & ID_MASK)

    @property
    def freed(self) -> int:
        return -sum(change for change in self._live.values() if change < 0)

    def matches(self, db: Database) -> bool:
        """Whether the catalog's totals are what was counted here."""
        totals = {
            (used.part, bool(used.kept), used.schema): [used.samples, used.stored, used.raw]
            for used in reads.usage(db)
            if used.samples or used.stored or used.raw
        }
        live = {segment.id: segment.live for segment in reads.segments(db) if segment.live}
        counted = {segment: size for segment, size in self._live.items() if size}
        return (totals, live) == (self._totals, counted) and sharing.matches(db, self._uses)

    def declare_schemas(self, db: Database) -> None:
        """Let this transaction read back the rows that it has written so far."""
        for part, kept, schema in self._totals.keys() - self._declared:
            db.execute(_INSERT_SCHEMA, (0, 0, 0, part, kept, schema.id, schema.spec, self._version))
            self._declared.add((part, kept, schema))

    def write(self, db: Database, unsynced_since: int | None) -> None:
        """Apply the sums. A schema from before the last sync stays, for the undo rows."""
        self._write_uses(db)
        for (part, kept, schema), total in self._totals.items():
            row = (part, kept, schema.id)
            if any(total) and not db.execute(_UPDATE_SCHEMA, (*total, *row)).rowcount:
                db.execute(_INSERT_SCHEMA, (*total, *row, schema.spec, self._version))
            if total[0] <= 0:
                sql = f"DELETE FROM layouts WHERE {_SCHEMA} AND samples = 0 AND version >= ?"
                db.execute(sql, (*row, unsynced_since or 0))
        for segment, ends in self._ends.items():
            values = (self._live.get(segment, 0), *ends, *self._ids, segment)
            if not db.execute(_UPDATE_APPENDED, values).rowcount:
                raise DiskError(
                    f"segment {segment} was reclaimed while this process wrote to it, so its locks "
                    "were lost; nothing was committed"
                )
        for segment, change in self._live.items():
            if change and segment not in self._ends:
                db.execute("UPDATE segments SET live = live + ? WHERE id = ?", (change, segment))
            if change < 0 and not self.emptied:
                sql = "SELECT 1 FROM segments WHERE id = ? AND live = 0"
                self.emptied = bool(db.execute(sql, (segment,)).fetchall())


_SCHEMA = "part = ? AND cleared = ? AND id = ?"
_UPDATE_SCHEMA = (
    f"UPDATE layouts SET samples = samples + ?, stored = stored + ?, raw = raw + ? WHERE {_SCHEMA}"
)
_INSERT_SCHEMA = (
    "INSERT OR IGNORE INTO layouts (samples, stored, raw, part, cleared, id, spec, version) "
    "VALUES (?,?,?,?,?,?,?,?)"
)
_UPDATE_APPENDED = """UPDATE segments SET live = live + ?, size = max(size, ?),
    synced = max(synced, ?), first = min(first, ?), last = max(last, ?), died = NULL WHERE id = ?"""
