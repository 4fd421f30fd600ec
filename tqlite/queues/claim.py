"""`Claim`: a batch that is held for the length of a `with` block."""

import collections
import contextlib
import functools
import itertools
import math
import os
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tqlite import asynchronous
from tqlite.catalog import reads, tasks
from tqlite.catalog.changes import Changes
from tqlite.catalog.claims import End
from tqlite.catalog.connection import Database
from tqlite.catalog.tasks import Needs
from tqlite.disk import calls, threads
from tqlite.engine import lookups
from tqlite.engine.engine import Handle
from tqlite.errors import InvalidInputError, TqliteError, UsageError, listed
from tqlite.meta import KVBatchMeta, of_batch
from tqlite.queues import endings
from tqlite.queues.requests import Request
from tqlite.tensors import tagging
from tqlite.values import expressions, names
from tqlite.values.batch import Batch, Partition
from tqlite.values.expressions import UNKNOWN, Expression, Where

# Each sample's id, with the tag for which it was chosen, and its extents if those mattered.
_Chosen = dict[int, tuple[str, bytes | None] | None]

_TAGS = reads.Parts(extents=False)
_FIRST_PAGE = 256
_MANY_PASSED_OVER = 4096
_SHARE_FOR_LOOKING_BACK = 0.05  # Of a consumer's time.


class Wanted(NamedTuple):
    """The checked arguments of `Store.claim`."""

    partition: str
    task: str
    count_: int
    needs: Needs
    test: Expression | None
    group_by: str | None
    group_size: int
    timeout: float | None

    @classmethod
    def checked(
        cls,
        partition: Any,
        task: Any,
        count: Any,
        fields: Any,
        where: Where,
        group_by: Any,
        group_size: Any,
        timeout: float | None,
    ) -> "Wanted":
        count = names.check_count("count", count, 1)
        if (group_by is None) != (group_size is None):
            raise UsageError("group_by and group_size go together; give both or neither")
        size = 1 if group_size is None else names.check_count("group_size", group_size, 1)
        if count % size:
            raise InvalidInputError(
                f"count ({count}) is in samples, and must be a multiple of group_size ({size})"
            )
        test = expressions.compile_where(where)
        return cls(
            names.check_name(partition, "partition"),
            names.check_name(task, "task"),
            count,
            Needs([] if fields is None else names.field_paths(fields), expressions.as_json(where)),
            test,
            None if group_by is None else names.check_name(group_by, "group_by"),
            size,
            timeout,
        )

    def __str__(self) -> str:
        fields = [names.shown(path) for path in self.needs.paths]
        parts = [
            f"{self.count_} samples",
            fields and f"with fields {listed(fields)}",
            self.test and "that match the filter",
            self.group_by and f"in groups of {self.group_size} by {self.group_by!r}",
            f"for task {self.task!r} in partition {self.partition!r}",
        ]
        return " ".join(part for part in parts if part)


class _Bookmark(NamedTuple):
    """Where a task's next search starts, so that it need not pass over the same samples again."""

    id: int
    until: float


_bookmarks: "weakref.WeakKeyDictionary[Handle, dict[object, _Bookmark]]" = (
    weakref.WeakKeyDictionary()
)


class _Request(Request):
    def __init__(self, handle: Handle, wanted: Wanted) -> None:
        patience = math.inf if wanted.timeout is None else wanted.timeout
        super().__init__(handle, wanted.partition, wanted.task, wanted.needs, patience)
        self._wanted = wanted
        self._group = expressions.compile_value(wanted.group_by) if wanted.group_by else None

    def take(self) -> Batch | None:
        while chosen := lookups.despite_compaction(self.handle, self._choose):
            if batch := self.commit(functools.partial(self._hold_if_unchanged, chosen)):
                return batch
        return None

    def _hold_if_unchanged(self, chosen: _Chosen, changes: Changes) -> Batch | None:
        task, ids = self.find_task(changes.db), list(chosen)
        batch = reads.by_ids(changes.db, task.partition, ids)
        if len(batch) < len(ids) or len(tasks.among_unconsumed(changes.db, task, ids)) < len(ids):
            return None
        if self._goes_by_values:
            now = zip(batch.tag_texts, batch.packed_rows, chosen.values(), strict=True)
            if any(then not in ((tag, None), (tag, extents)) for tag, extents, then in now):
                return None
        self.hold(changes, task, ids)
        return batch

    @property
    def _goes_by_values(self) -> bool:
        return bool(self._wanted.test or self._group)

    def _ready(self, db: Database, start: int, limit: int) -> tuple[Partition, list[int]]:
        task = self.find_task(db)
        usage = reads.live_usage(db, task.partition, self.needs.paths)
        if sum(used.samples for used in usage) < self._wanted.count_:
            return task.partition, []
        schemas = [used.schema for used in usage]
        return task.partition, tasks.unconsumed(db, task, schemas, limit, start)

    def _choose(self) -> _Chosen:
        """Nothing if too few are ready."""
        count = self._wanted.count_
        _, first = self.handle.read(self._ready, 0, count)
        if len(first) < count or not self._goes_by_values:
            return dict.fromkeys(first) if len(first) == count else {}
        bookmarks, started = _bookmarks.setdefault(self.handle, {}), time.monotonic()
        mark = bookmarks.pop(task := (self.partition, self.task), None)
        if mark and started < mark.until and (chosen := self._search(mark.id)[0]):
            bookmarks[task] = mark._replace(id=max(chosen) + 1)
            return chosen
        chosen, looked_at = self._search(0)
        if chosen and looked_at > count + _MANY_PASSED_OVER:
            until = started + (time.monotonic() - started) / _SHARE_FOR_LOOKING_BACK
            bookmarks[task] = _Bookmark(max(chosen) + 1, until)
        return chosen

    def _search(self, start: int) -> tuple[_Chosen, int]:
        """The groups that are whole first, and how many samples were looked at."""
        wanted, chosen = self._wanted, _Chosen()
        groups: dict[object, _Chosen] = collections.defaultdict(dict)
        looked_at = 0
        for batch in self._candidates(start):
            ids, texts, extents = batch.ids, batch.tag_texts, batch.packed_rows
            for row, name in self._matching(batch):
                groups[name][ids[row]] = texts[row], extents[row] if extents else None
                if len(groups[name]) == wanted.group_size:
                    chosen |= groups.pop(name)
                    if len(chosen) == wanted.count_:
                        return chosen, looked_at + row + 1
            looked_at += len(batch)
        return {}, looked_at

    def _matching(self, batch: Batch) -> Iterable[tuple[int, object]]:
        """The rows that match, each with the name of its group."""
        tags = tagging.opened_where_possible(batch.tags, self.handle.options)
        samples = lookups.Lookups(self.handle.engine.reader, batch, tags)
        rows: Sequence[int] = range(len(batch))
        if test := self._wanted.test:
            rows = list(itertools.compress(rows, samples.compute(test)))
        if self._group is None:
            return zip(rows, rows, strict=True)
        named = zip(rows, samples.compute(self._group, rows), strict=True)
        return [(row, _group_name(v)) for row, v in named if v is not None and v is not UNKNOWN]

    def _candidates(self, start: int) -> Iterator[Batch]:
        def page(db: Database, start: int, size: int) -> Batch:
            partition, ids = self._ready(db, start, size)
            parts = lookups.parts_for(db, partition, [self._wanted.test, self._group], _TAGS)
            return reads.by_ids(db, partition, ids, parts=parts)

        size = max(self._wanted.count_, min(_FIRST_PAGE, 4 * self._wanted.count_))
        while batch := self.handle.read(page, start, size):
            calls.check()
            yield batch
            start, size = batch.ids[-1] + 1, min(4 * size, reads.PAGE)


def _group_name(value: Any) -> object:
    return value if isinstance(value, str | int | float) else (repr(value),)


class Claim:
    """Made by `Store.claim`. Use it in `with` or `async with`, which gives a `KVBatchMeta`."""

    def __init__(self, handle: Handle, wanted: Wanted) -> None:
        self._handle, self._wanted = handle, wanted
        self._request, self._pid = _Request(handle, wanted), os.getpid()
        self._if_dropped: weakref.finalize[Any, Any] | None = None

    def __repr__(self) -> str:
        return f"<tqlite.Claim of {self._wanted}; use it in a with statement>"

    def _begin(self) -> tuple[Any, float | None, str]:
        if self._if_dropped:
            raise UsageError("a claim serves one with statement; call store.claim again")
        # An interrupt can strike where neither `__enter__` nor `__exit__` sees it.
        self._if_dropped = weakref.finalize(self, _give_back_dropped, self._request, self._pid)
        self._if_dropped.atexit = False
        return self._meta, self._wanted.timeout, str(self._wanted)

    def _meta(self, batch: Batch | None) -> KVBatchMeta | None:
        if batch is None:
            return None
        meta = of_batch(batch, self._handle.options)
        if paths := self._wanted.needs.paths:
            meta.fields = list(dict.fromkeys(path[0] for path in paths))
        return meta

    def _end(self, error: BaseException | None) -> None:
        if self._pid == os.getpid() and self._if_dropped:
            if error is None:
                endings.end_own(self._handle, [self._request.id], End.FINISHED)
            else:
                end = End.FAILED if isinstance(error, Exception) else End.INTERRUPTED
                with contextlib.suppress(OSError, TqliteError):  # The first error says more.
                    endings.end_own(self._handle, [self._request.id], end)
            self._if_dropped.detach()

    def __enter__(self) -> KVBatchMeta:
        arguments = self._begin()
        return self._request.wait(*arguments)  # type: ignore[no-any-return]

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            self._end(error)
        except BaseException as interrupt:
            if not isinstance(interrupt, Exception):
                self._end(error)
            raise

    async def __aenter__(self) -> KVBatchMeta:
        arguments = self._begin()
        return await self._request.wait_async(*arguments)  # type: ignore[no-any-return]

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        await asynchronous.to_its_end(functools.partial(self._end, error))


def _give_back_dropped(request: Request, pid: int) -> None:
    if request.may_hold and pid == os.getpid():
        threads.start(request.withdraw)  # A finalizer can run under any lock.
