"""`tqlite compact`."""

import click

import tqlite

from .. import options, terminal


@click.command("compact")
@options.store
@options.some_partition
@click.option("--compress", is_flag=True, help="Rewrite every value with zstd.")
@click.option("--where", metavar="EXPR", help="Drop the cleared samples that match.")
@click.option(
    "--max-cleared",
    metavar="SIZE",
    callback=options.byte_count,
    help="Drop the oldest cleared samples beyond a size, such as 10GB, or 0.",
)
def command(
    store: str, partition: str | None, compress: bool, where: str | None, max_cleared: int | None
) -> None:
    """Free dead space now. It is safe beside readers and writers, and safe to kill.

    Live samples always stay. So do those that keep_cleared has kept, unless --where or
    --max-cleared drops them, in PARTITION or in the whole store.

    \b
    Examples:
      tqlite compact runs/today --compress
      tqlite compact runs/today --where "step < 100" --max-cleared 10GB
    """
    with tqlite.open(store, create=False) as opened, terminal.progress("compacting") as progress:
        opened.check_where(partition, where, cleared=True)
        before = opened.info()
        opened.compact(
            partition,
            compress=compress,
            drop_cleared=where,
            max_cleared_bytes=max_cleared,
            progress=progress,
        )
        after = opened.info()
    if where or max_cleared is not None:
        dropped = max(0, before["cleared_samples"] - after["cleared_samples"])
        terminal.say(f"dropped {terminal.counted(dropped, 'cleared sample')}")
    text = f"segments went from {_size(before)} to {_size(after)}"
    if after["dead_bytes"]:
        text += f"; {terminal.size(after['dead_bytes'])} must wait for datasets or writers"
    terminal.say(text)


def _size(facts: tqlite.StoreInfo) -> str:
    return terminal.size(facts["live_bytes"] + facts["cleared_bytes"] + facts["dead_bytes"])
