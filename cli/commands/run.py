"""`tqlite run`."""

import contextlib
import itertools
import os
import signal
import subprocess
import tempfile
import time
import types
from collections.abc import Iterator
from typing import NamedTuple

import click

import tqlite
from tqlite import alias
from tqlite.catalog import queries
from tqlite.engine import directory, info
from tqlite.engine.handle import Handle, Options, real_path
from tqlite.values import pickles

from .. import options, terminal

_PASSED_ON = (
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGUSR1,
    signal.SIGUSR2,
)


class _Counts(NamedTuple):
    live: int
    kept: int
    lost: int  # Cleared and not kept, ever.
    keeping: bool

    @classmethod
    def of(cls, handle: Handle) -> "_Counts":
        facts, ever = info.info(handle), handle.read(queries.state).next_sample
        return cls(
            facts["samples"],
            facts["cleared_samples"],
            ever - facts["samples"] - facts["cleared_samples"],
            facts["keep_cleared"],
        )


@click.command()
@options.store
@click.option("--resume", is_flag=True, help="Go on with the samples that the store holds.")
@click.option("--fresh", is_flag=True, help="Move an existing store aside, and start empty.")
@click.option("--keep-cleared", is_flag=True, help="Keep cleared samples, to inspect afterwards.")
@click.option("--allow-pickle", is_flag=True, help="Also open pickles that others have made.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    store: str,
    resume: bool,
    fresh: bool,
    keep_cleared: bool,
    allow_pickle: bool,
    command: tuple[str, ...],
) -> None:
    """Run a program whose `import transfer_queue` gets tqlite, on STORE.

    It holds for all the program's descendants. Signals and the exit status are passed on.

    \b
    Example:
      tqlite run runs/today --keep-cleared -- python train.py
    """
    from tqlite.transferqueue import current, settings

    if resume and fresh:
        raise click.UsageError("--resume and --fresh exclude each other")
    path = real_path(store)
    if fresh and directory.is_store(path):
        _move_aside(path)
    with options.writing(path, create=True) as handle:
        before = _Counts.of(handle)
        if (before.live or before.kept) and not resume:
            raise click.ClickException(
                f"{store} already holds {_holding(before)}; pass --resume to go on with them, or "
                "--fresh to move it aside"
            )
        handle.configure(None, keep_cleared or None)
        settings.start_or_join(handle, {}, reset=not resume)
        handle.core.locks.leave_job()  # The program's own `init` is the one that counts.
        version = handle.read(queries.version)
    environment = os.environ | alias.environment()
    environment |= current.environment(path, Options(allow_pickle=allow_pickle, sign_pickles=True))
    with _signing_key() as key_path:
        status = _supervise(command, environment | {pickles.KEY_VARIABLE: key_path})
    try:
        with options.reading(path) as handle:
            after, untouched = _Counts.of(handle), handle.read(queries.version) == version
    except OSError as error:  # The program's own status still matters most.
        terminal.tell(f"tqlite: {error}")
    else:
        terminal.tell(f"tqlite: {store} holds {_holding(after)}; see `tqlite ls`")
        if untouched:
            terminal.tell(
                "tqlite: the program wrote nothing to it; if it used TransferQueue, a launcher may "
                "have cleared its environment or changed its Python, and so run the real package"
            )
        if after.lost > before.lost and not after.keeping:
            terminal.tell(
                f"tqlite: {terminal.counted(after.lost - before.lost, 'sample')} got cleared; "
                "--keep-cleared keeps them to inspect"
            )
    raise SystemExit(status)


@contextlib.contextmanager
def _signing_key() -> Iterator[str]:
    """The user's key, or one for this run alone where the user can keep none."""
    with contextlib.ExitStack() as stack:
        path = os.path.abspath(pickles.key_path())
        try:
            pickles.make_key(path)
        except OSError as error:
            terminal.tell(
                f"tqlite: {error}; after this run, its pickled values will need allow_pickle=True"
            )
            path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "key")
            pickles.make_key(path)
        yield path


def _holding(counts: _Counts) -> str:
    return terminal.counted(counts.live, "sample") + (
        f" and {counts.kept:,} cleared ones" if counts.kept else ""
    )


def _move_aside(path: str) -> None:
    with (
        contextlib.suppress(tqlite.DamagedError, tqlite.FormatError),
        options.reading(path) as handle,
    ):
        if handle.core.locks.writer_alive():
            raise click.ClickException(
                f"another process is writing to {path}, so it cannot be moved aside"
            )
    aside = next(name for n in itertools.count(1) if not os.path.lexists(name := f"{path}.old-{n}"))
    os.rename(path, aside)
    terminal.tell(f"tqlite: moved the earlier store to {aside}")


def _supervise(command: tuple[str, ...], environment: dict[str, str]) -> int:
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def pass_on(number: int, _: types.FrameType | None) -> None:
        if child is None:
            early.append(number)
        elif (
            number not in (signal.SIGINT, signal.SIGQUIT) or not _in_foreground()
        ):  # The keyboard told it already.
            child.send_signal(number)

    for number in _PASSED_ON:
        if (
            signal.getsignal(number) != signal.SIG_IGN
        ):  # As under nohup, which the program inherits.
            signal.signal(number, pass_on)
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        terminal.tell(f"tqlite: cannot run {command[0]!r}: {error.strerror}")
        raise SystemExit(127 if isinstance(error, FileNotFoundError) else 126) from None
    for pending in early:
        child.send_signal(pending)
    # Not `wait`: Python runs no handler while that blocks, if another thread took the signal.
    while (status := child.poll()) is None:
        time.sleep(0.02)
    return status if status >= 0 else 128 - status


def _in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb") as tty:
            return os.tcgetpgrp(tty.fileno()) == os.getpgrp()
    except OSError:
        return False
