"""`tqlite info`."""

from typing import Any

import click

from tqlite.engine import info as summary

from .. import options, terminal
from ..terminal import counted, size


@click.command()
@options.store
@options.as_json
def info(store: str, as_json: bool) -> None:
    """Show a store's format, sizes, settings, views, buffers and writer.

    \b
    Example:
      tqlite info runs/today
    """
    with options.reading(store) as handle:
        facts = summary.info(handle)
    if as_json:
        terminal.write([terminal.to_json(facts)])
        return
    stored, setting = facts["live_bytes"] + facts["cleared_bytes"], facts["compression"]
    lines = {
        "path": facts["path"],
        "format": facts["format"],
        "samples": f"{facts['samples']:,} in {counted(len(facts['partitions']), 'partition')}",
        "live": size(facts["live_bytes"]),
        "cleared": (
            f"{counted(facts['cleared_samples'], 'sample')} kept, {size(facts['cleared_bytes'])} "
            f"(keep_cleared is {'on' if facts['keep_cleared'] else 'off'})"
        ),
        "dead": size(facts["dead_bytes"]),
        "files": (
            f"{counted(facts['segments'], 'segment')}, and a catalog of "
            f"{size(facts['catalog_bytes'])}"
        ),
        "compression": (
            f"zstd for {', '.join(setting)}" if isinstance(setting, dict) else setting or "off"
        )
        + (
            f"; {size(facts['raw_bytes'])} are stored in {size(stored)}, "
            f"{facts['raw_bytes'] / stored:.1f}x"
            if stored < facts["raw_bytes"]
            else ""
        ),
        "views": ", ".join(f"{name} (of {partition})" for name, partition in facts["views"].items())
        or "none",
        "buffers": ", ".join(
            f"{name} ({size(own['bytes'])})" for name, own in facts["buffers"].items()
        )
        or "none",
        "disk": facts["disk"],
        "writer": _writer(facts["writer"], facts["publication_age"]),
    }
    if facts["checkpoint"] is not None:
        lines["checkpoint"] = terminal.to_json(facts["checkpoint"])
    terminal.say(*(f"{name + ':':13}{text}" for name, text in lines.items()))


def _writer(writer: dict[str, Any], age: float | None) -> str:
    if "host" not in writer:
        return "a process has it open for writing" if writer["active"] else "none"
    state = (
        "has closed" if writer["closed"] else "is writing" if writer["active"] else "has not closed"
    )
    return f"host {writer['host']} (process {writer['pid']}) {state}" + (
        "" if age is None else f"; its last publication is {age:.0f} s old"
    )
