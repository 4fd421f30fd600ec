"""One request for a batch, by `claim` or by `get_meta`: waiting for it, and taking it."""

import abc

__lazy_modules__ = ["asyncio"]

import asyncio
import contextlib
import math
import os
import time
from collections.abc import Callable, Sequence

from tqlite import asynchronous
from tqlite.catalog import claims, reads, tasks
from tqlite.catalog.changes import Changes
from tqlite.catalog.claims import Claim, End
from tqlite.catalog.connection import Database
from tqlite.catalog.tasks import Needs, Task
from tqlite.disk.calls import Call
from tqlite.engine import holders, waiting
from tqlite.engine.engine import Handle
from tqlite.errors import ClosedError
from tqlite.queues import consumers, endings
from tqlite.values.batch import Batch

type Deliver[T] = Callable[[Batch | None], T | None]  # It returns None to go on waiting.

_LEAST_PATIENCE = 0.5  # Seconds for a lock, so that no timeout is too short for a busy store.


class Request(abc.ABC):
    """`previous` are the claims that asking finishes. It waits `patience` seconds for locks."""

    until_next = False

    def __init__(
        self,
        handle: Handle,
        partition: str,
        task: str,
        needs: Needs,
        patience: float,
        previous: Sequence[int] = (),
    ) -> None:
        self.handle, self.partition, self.task, self.needs = handle, partition, task, needs
        self.id = holders.random_id()
        self.previous = previous
        self.version = 0  # Of its last commit.
        self._deadline = time.monotonic() + patience
        self._holder, self.may_hold = 0, False

    @abc.abstractmethod
    def take(self) -> Batch | None:
        """Choose samples, and `commit` a change that calls `hold`. None if too few are ready."""

    def undo(self, changes: Changes) -> bool:
        """Take back what `take` has committed. Returns whether that has freed any samples."""
        return bool(claims.end(changes, [self.id], End.INTERRUPTED))

    def find_task(self, db: Database) -> Task:
        return tasks.find(db, reads.partition(db, self.partition), self.task)

    def commit[T](self, change: Callable[[Changes], T]) -> T:
        def after_previous(changes: Changes) -> T:
            claims.end(changes, self.previous, End.FINISHED)
            self.version = changes.version
            return change(changes)

        result = self.handle.write(after_previous)
        consumers.forget(self.previous)
        self.previous = ()
        return result

    def hold(
        self, changes: Changes, task: Task, ids: Sequence[int], grant: tuple[str, str] | None = None
    ) -> Task:
        """Claim samples that the task has yet to consume, and return it as it is registered."""
        self.may_hold = True
        task = tasks.register(changes, task, self.needs)
        tasks.consume(changes, task, ids)
        if grant and not ids:  # Another process of its rank has taken them.
            ids = claims.of_grant(changes.db, task, *grant)
        if ids:
            holder = self._holder, os.getpid(), changes.now, self.until_next
            batch, rank = grant or (None, None)
            claim = Claim(self.id, task.id, *holder, batch, rank, len(ids))
            claims.add(changes, claim, ids)
        return task

    def _attempt(self) -> Batch | None:
        def standing(db: Database) -> tuple[Task, list[Claim]]:
            task = self.find_task(db)
            return task, claims.of_task(db, task)

        def register(changes: Changes) -> None:
            if (task := self.find_task(changes.db)).partition.listed:
                tasks.register(changes, task, self.needs)

        self._holder = holders.id_of(self.handle)
        task, held = self.handle.read(standing)
        if ended := holders.ended(self.handle.path, held):
            endings.end_others(self.handle, ended)
        batch = None
        try:
            batch = self.take()
        finally:  # A task that has had nothing yet shows in the status too.
            if self.previous or (task.partition.listed and not task.id and not batch):
                self.commit(register)
        return batch

    def _look[T](self, deliver: Deliver[T]) -> T | None:
        # Not the commit lock: samplers and filters are users' code.
        return deliver(self.handle.writer().locks.tasks.run(self._attempt))

    def _call(self) -> Call:
        return Call(max(_LEAST_PATIENCE, self._deadline - time.monotonic()))

    def withdraw(self) -> None:
        """For a caller that has left, and has cancelled any attempt that is still running."""

        def undo() -> None:
            self.handle.writer().locks.tasks.run(lambda: self.handle.write(self.undo))

        if self.may_hold:
            with contextlib.suppress(ClosedError):
                Call(math.inf).run(undo)
            consumers.forget([self.id])

    def wait[T](self, deliver: Deliver[T], timeout: float | None, awaited: str) -> T:
        def look() -> T | None:
            return self._call().run(lambda: self._look(deliver))

        try:
            result = look()
            if result is None:
                result = waiting.until(self.handle, look, timeout, awaited)
            return result
        except BaseException:
            self.withdraw()
            raise

    async def wait_async[T](self, deliver: Deliver[T], timeout: float | None, awaited: str) -> T:
        async def look() -> T | None:
            return await asynchronous.in_thread(lambda: self._look(deliver), self._call())

        try:
            return await waiting.until_async(self.handle, look, timeout, awaited)
        except (asyncio.CancelledError, Exception):
            if self.may_hold:
                await asynchronous.to_its_end(self.withdraw)
            raise
