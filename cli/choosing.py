"""Opening a store for a command that chooses samples, so that no answer misleads."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import tqlite

from . import terminal


def kept_note(store: tqlite.Store, choice: Mapping[str, Any]) -> str | None:
    """None unless kept samples are being left out."""
    partitions = {} if choice["cleared"] else store.partitions(cleared=True)
    chosen = [totals for name, totals in partitions.items() if choice["partition"] in (None, name)]
    if kept := sum(totals["cleared_samples"] for totals in chosen):
        return f"Left out: {terminal.counted(kept, 'kept sample')}, which --cleared takes too."
    return None


@contextlib.contextmanager
def reading(path: str, choice: Mapping[str, Any]) -> Iterator[tqlite.Store]:
    """`choice` has the command's `partition`, `where` and `cleared`.

    A misspelt name is an error, and kept samples that were left out are mentioned at the end.
    """
    with tqlite.open(path, readonly=True) as store:
        note = kept_note(store, choice)
        try:
            store.check_where(choice["partition"], choice["where"], cleared=choice["cleared"])
            yield store
        except BrokenPipeError:
            note = None
            raise
        finally:
            if note:
                terminal.tell(note)
