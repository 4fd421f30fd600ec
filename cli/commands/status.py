"""`tqlite status`."""

import click

import tqlite

from .. import options, tables, terminal

_HEADINGS = ("PARTITION", "TASK", "WAITING", "HELD", "FINISHED", "SET ASIDE", "RATE", "OLDEST WAIT")
_KEYS_SHOWN = 5


@click.command("status")
@options.store
@options.some_partition
@options.as_json
def command(store: str, partition: str | None, as_json: bool) -> None:
    """Show what is waiting for each task of a pipeline, and how fast it works.

    The slow stage is the one with the oldest wait.

    \b
    Example:
      tqlite status runs/today
    """
    with tqlite.open(store, readonly=True) as opened:
        tasks = opened.tasks(partition)
    if as_json:
        terminal.write(map(terminal.to_json, tasks))
    elif not tasks:
        terminal.tell("no task has asked for samples, by claim or by get_meta")
    else:
        tables.print_whole(_HEADINGS, list(map(_row, tasks)), naming=2)
        terminal.say(*(note for task in tasks for note in _notes(task)))


def _row(task: tqlite.TaskStatus) -> list[str]:
    counts = task["waiting"], task["held"], task["finished"], task["set_aside"]
    wait = "-" if task["oldest_wait"] is None else terminal.duration(task["oldest_wait"])
    numbers = [f"{count:,}" for count in counts]
    return [task["partition"], task["task"], *numbers, _rate(task["rate"]), wait]


def _rate(rate: float | None) -> str:
    if rate is None:
        return "-"
    if rate >= 100:
        return f"{rate:,.0f}/s"
    return f"{rate:.3g}/s" if rate >= 0.1 else f"{3600 * rate:.0f}/h"


def _notes(task: tqlite.TaskStatus) -> list[str]:
    name, notes = f"{task['partition']}/{task['task']}", []
    if (held := task["oldest_hold"]) is not None:
        holders = ", ".join(map(str, task["holders"]))
        notes.append(f"{name}: held for up to {terminal.duration(held)}, by process {holders}")
    if keys := task["set_aside_keys"][:_KEYS_SHOWN]:
        more = " and others" if task["set_aside"] > len(keys) else ""
        notes.append(f"{name}: set aside, as its consumers kept failing: {', '.join(keys)}{more}")
    return notes
