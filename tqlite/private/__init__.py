"""Every use of another library's private names, in one module for each library or part of one.

A name is here only if no public route exists, or if that route was measured and is much slower.
Any release may change such a name. So each has a self-test, which runs when the name is first
needed. If that fails, we take the public route, or raise `UnsupportedVersionError`.
"""

import functools
import logging
from collections.abc import Callable

from tqlite.errors import UnsupportedVersionError

log = logging.getLogger("tqlite")


def self_test[T](test: Callable[[], T]) -> Callable[[], T | None]:
    """Run a test once, on its first call, and keep its result. One that raises gives None."""

    @functools.cache
    def result() -> T | None:
        try:
            return test()
        except Exception:
            log.debug("tqlite: the self-test %s has raised", test.__name__, exc_info=True)
            return None

    return result


def unsupported(library: str, consequence: str, remedy: str) -> UnsupportedVersionError:
    """The error for a failed self-test, where there is no public route."""
    return UnsupportedVersionError(
        f"this release of {library} has changed a private name that tqlite relies on, so "
        f"{consequence}; {remedy}, or upgrade tqlite"
    )
