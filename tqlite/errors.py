"""Every error that tqlite raises. Each also inherits the builtin that a caller would catch."""

from collections.abc import Callable, Sequence
from typing import Any


class TqliteError(Exception):
    """The base of all tqlite errors."""


class InvalidInputError(TqliteError, ValueError):
    """An argument cannot be used. Nothing was changed."""


class InvalidTypeError(InvalidInputError, TypeError):
    """An argument has the wrong type. Nothing was changed."""


class UsageError(InvalidInputError):
    """A call is wrong whatever the store holds, as with a filter that cannot be read."""


class PickleNotAllowedError(InvalidTypeError):
    """A value needs pickle, which the store's options do not allow."""


class KeyNotFoundError(TqliteError, ValueError, KeyError):
    """A key, a sample index, a partition, a view or a buffer does not exist."""

    __str__ = Exception.__str__  # A KeyError would print its message in quotes.


class NotFoundAtRuntimeError(KeyNotFoundError, RuntimeError):
    """For the calls in which TransferQueue raises a `RuntimeError`."""


class FieldNotFoundError(TqliteError, ValueError):
    """The samples lack a field that was asked for."""


class SnapshotError(TqliteError, ValueError, RuntimeError):
    """Ranks, or a dataset and a saved state, do not describe the same samples."""


class ClosedError(TqliteError, ValueError, RuntimeError):
    """The store is closed or was never opened, or the buffer was deleted."""


class SamplerError(InvalidInputError, RuntimeError):
    """A task queue's sampler raised an error, which is this one's cause."""


class WaitTimeoutError(TqliteError, TimeoutError, RuntimeError):
    """The samples did not arrive in time."""


class StoreNotFoundError(TqliteError, FileNotFoundError):
    """There is no store at the path."""


class AlreadyExistsError(TqliteError, FileExistsError, ValueError):
    """Something else is in the place of what would be created."""


class ReadOnlyError(TqliteError, PermissionError):
    """A write was asked of a store that is open for reading only."""


class WriterConflictError(TqliteError, OSError):
    """Another host writes to this store on a shared disk."""


class DiskError(TqliteError, OSError):
    """The disk is full or failing. The operation changed nothing."""


class DamagedError(TqliteError, OSError):
    """Stored bytes are not what was written."""


class SegmentMissingError(DamagedError):
    """A segment file is gone: reclaimed since the read was planned, or deleted from outside."""


class FormatError(TqliteError, OSError):
    """The store was written in a format that this release does not read."""


class UnsupportedVersionError(TqliteError, RuntimeError):
    """A library has changed a private name that a feature of tqlite cannot do without."""


def brief(value: object, limit: int = 120) -> str:
    """Quote a value for a message, cut to a readable length."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def listed(items: Sequence[object], limit: int = 10) -> str:
    """Quote the first few items for a message, and count the rest."""
    text = ", ".join(map(brief, items[:limit])) or "none"
    return text if len(items) <= limit else f"{text} and {len(items) - limit} more"


class NeverStopping:
    """Users' function, with `StopIteration` made an error: a loop would take it for its own end."""

    def __init__(self, function: Callable[..., Any], what: str) -> None:
        self.function, self._what = function, what

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.function(*args, **kwargs)
        except StopIteration as error:
            raise RuntimeError(f"{self._what} raised StopIteration") from error
