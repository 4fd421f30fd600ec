"""`tqlite run`."""

import itertools
import os
import signal
import subprocess
import time
import types
from typing import Literal

import click

import tqlite

from .. import options, terminal

_PASSED_ON = (
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGUSR1,
    signal.SIGUSR2,
)


def _refuse_resume(_: click.Context, __: click.Parameter, is_given: bool) -> None:
    if is_given:
        raise click.UsageError(
            "--resume is gone. Leave it out to restart a trainer, which then finds the queue empty "
            "as it expects; pass --keep-queue for a program that goes on with what is in it"
        )


@click.command("run")
@options.store
@click.option("--keep-queue", is_flag=True, help="Go on with the samples that are in the queue.")
@click.option("--fresh", is_flag=True, help="Move an existing store aside, history and all.")
@click.option("--keep-cleared", is_flag=True, help="Keep cleared samples, to inspect afterwards.")
@click.option("--no-sync", is_flag=True, help="Put faster. That survives kills, but no power cut.")
@click.option("--compress", is_flag=True, help="Compress new values with zstd.")
@click.option("--allow-pickle", is_flag=True, help="Also open pickles that others have made.")
@click.option("--resume", is_flag=True, hidden=True, expose_value=False, callback=_refuse_resume)
@click.argument("program", metavar="COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
def command(
    store: str,
    keep_queue: bool,
    fresh: bool,
    keep_cleared: bool,
    no_sync: bool,
    compress: bool,
    allow_pickle: bool,
    program: tuple[str, ...],
) -> None:
    """Run a program whose `import transfer_queue` gets tqlite, on STORE.

    It holds for all the program's descendants. Signals and the exit status are passed on. Run
    again, it starts a new attempt: the queue is empty, and what was left in it is kept.

    \b
    Example:
      tqlite run runs/today --keep-cleared -- python train.py
    """
    if keep_queue and fresh:
        raise click.UsageError("--keep-queue and --fresh exclude each other")
    path = os.path.realpath(os.path.expanduser(store))
    if fresh:
        _move_aside(path)
    choices = {"keep_queue": keep_queue, "allow_pickle": allow_pickle, "sync": not no_sync}
    with tqlite.program_environment(store, **choices) as environment:
        compression: Literal["zstd"] | None = "zstd" if compress else None
        tqlite.open(path, keep_cleared=keep_cleared or None, compression=compression).close()
        before = _info(path)
        status = _supervise(program, environment)
    try:
        _report(store, before, _info(path))
    except OSError as error:  # The program's own status still matters most.
        terminal.tell(f"tqlite: {error}")
    raise SystemExit(status)


def _info(path: str) -> tqlite.StoreInfo:
    with tqlite.open(path, readonly=True) as opened:
        return opened.info()


def _report(store: str, before: tqlite.StoreInfo, after: tqlite.StoreInfo) -> None:
    terminal.tell(f"tqlite: {store} holds {_holding(after)}; see `tqlite ls`")
    if after["commits"] == before["commits"]:
        terminal.tell(
            "tqlite: the program wrote nothing to it; if it used TransferQueue, a launcher may "
            "have cleared its environment or changed its Python, and so run the real package"
        )
    if (lost := _gone(after) - _gone(before)) > 0 and not after["keep_cleared"]:
        terminal.tell(
            f"tqlite: {terminal.counted(lost, 'sample')} got cleared; --keep-cleared keeps them to "
            "inspect"
        )


def _gone(facts: tqlite.StoreInfo) -> int:
    return facts["samples_ever"] - facts["samples"] - facts["cleared_samples"]


def _holding(facts: tqlite.StoreInfo) -> str:
    live, kept = terminal.counted(facts["samples"], "sample"), facts["cleared_samples"]
    return f"{live} and {kept:,} cleared ones" if kept else live


def _move_aside(path: str) -> None:
    try:
        facts = _info(path)
        is_in_use = facts["writer"]["active"] or facts["running"]
    except tqlite.StoreNotFoundError:
        return
    except (tqlite.DamagedError, tqlite.FormatError):
        is_in_use = False
    if is_in_use:
        raise click.ClickException(
            f"another process is at work on {path}, so it cannot be moved aside"
        )
    aside = next(name for n in itertools.count(1) if not os.path.lexists(name := f"{path}.old-{n}"))
    os.rename(path, aside)
    terminal.tell(f"tqlite: moved the earlier store to {aside}")


def _supervise(command: tuple[str, ...], environment: dict[str, str]) -> int:
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def pass_on(number: int, _: types.FrameType | None) -> None:
        # The keyboard tells the whole foreground group, and so has told the program already.
        from_keyboard = number in (signal.SIGINT, signal.SIGQUIT) and _in_foreground()
        if child is None:
            early.append(number)
        elif not from_keyboard:
            child.send_signal(number)

    for number in _PASSED_ON:
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup, which is passed on.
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
