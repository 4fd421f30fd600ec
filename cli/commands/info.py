"""`tqlite info`."""

import click

import tqlite

from .. import options, terminal
from ..terminal import counted, size


@click.command("info")
@options.store
@options.as_json
def command(store: str, as_json: bool) -> None:
    """Show a store's format, sizes, settings, views, buffers and writer.

    \b
    Example:
      tqlite info runs/today
    """
    with tqlite.open(store, readonly=True) as opened:
        facts = opened.info()
    if as_json:
        terminal.write([terminal.to_json(facts)])
        return
    kept = f"{counted(facts['cleared_samples'], 'sample')} kept, {size(facts['cleared_bytes'])}"
    catalog = size(facts["catalog_bytes"])
    views = [f"{name} (of {partition})" for name, partition in facts["views"].items()]
    buffers = [f"{name} ({size(each['bytes'])})" for name, each in facts["buffers"].items()]
    lines = {
        "path": facts["path"],
        "format": facts["format"],
        "samples": f"{facts['samples']:,} in {counted(len(facts['partitions']), 'partition')}",
        "live": size(facts["live_bytes"]),
        "cleared": f"{kept} (keep_cleared is {'on' if facts['keep_cleared'] else 'off'})",
        "shared": _sharing(facts),
        "dead": size(facts["dead_bytes"]),
        "files": f"{counted(facts['segments'], 'segment')}, and a catalog of {catalog}",
        "compression": _compression(facts),
        "views": ", ".join(views) or "none",
        "buffers": ", ".join(buffers) or "none",
        "disk": facts["disk"],
        "writer": _writer(facts),
    }
    if facts["attempt"]:
        lines["attempt"] = (
            f"{facts['attempt']}, which {'is running' if facts['running'] else 'has ended'}"
        )
    if facts["checkpoint"] is not None:
        lines["checkpoint"] = terminal.to_json(facts["checkpoint"])
    terminal.say(*(f"{name + ':':13}{text}" for name, text in lines.items()))


def _sharing(facts: tqlite.StoreInfo) -> str:
    total, saved = facts["live_bytes"] + facts["cleared_bytes"], facts["shared_bytes"]
    if not saved:
        return "nothing"
    return f"{size(saved)} saved by storing equal values once; all take {size(total - saved)}"


def _compression(facts: tqlite.StoreInfo) -> str:
    setting, raw = facts["compression"] or "off", facts["raw_bytes"]
    text = f"zstd for {', '.join(setting)}" if isinstance(setting, dict) else setting
    stored = facts["live_bytes"] + facts["cleared_bytes"]
    if stored < raw:
        text += f"; {size(raw)} are stored in {size(stored)}, {raw / stored:.1f}x"
    return text


def _writer(facts: tqlite.StoreInfo) -> str:
    writer, age = facts["writer"], facts["publication_age"]
    if "host" not in writer:
        return "a process has it open for writing" if writer["active"] else "none"
    state = "is writing" if writer["active"] else "has not closed"
    if writer["closed"]:
        state = "has closed"
    if age is not None:
        state += f"; its last publication is {age:.0f} s old"
    return f"host {writer['host']} (process {writer['pid']}) {state}"
