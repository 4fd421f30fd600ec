"""Opening a store for a command that chooses samples, so that no answer misleads."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import click

import tqlite

from . import terminal


@contextlib.contextmanager
def reading(path: str, choice: Mapping[str, Any]) -> Iterator[tqlite.Store]:
    """`choice` has the command's `partition`, `where` and `cleared`.

    A misspelt name is an error, and kept samples that were left out are mentioned at the end.
    """
    partition, cleared = choice["partition"], choice["cleared"]
    with tqlite.open(path, readonly=True) as store:
        partitions = {} if cleared else store.partitions(cleared=True)
        chosen = [totals for name, totals in partitions.items() if partition in (None, name)]
        kept = sum(totals["cleared_samples"] for totals in chosen)
        note = f"--cleared also takes the {terminal.counted(kept, 'sample')} that keep_cleared kept"
        try:
            store.check_where(partition, choice["where"], cleared=cleared)
            yield store
        except (tqlite.KeyNotFoundError, tqlite.FieldNotFoundError, click.ClickException):
            if kept:
                terminal.tell(note)
            raise
        if kept:
            terminal.tell(note)
