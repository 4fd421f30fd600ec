"""`tqlite verify`, `compact` and `takeover`."""

from typing import Any

import click

from tqlite.catalog import queries
from tqlite.engine import maintenance, verification

from .. import options, samples, terminal


@click.command()
@options.store
@options.as_json
def verify(store: str, as_json: bool) -> None:
    """Check the catalog and every value's checksum, and name what is damaged.

    \b
    Example:
      tqlite verify runs/today
    """
    count = 0
    with options.reading(store) as handle, terminal.progress("verifying") as progress:
        for problem in verification.verify(handle.core, progress):
            count += 1
            terminal.say(terminal.to_json(problem._asdict()) if as_json else problem.message)
    if count:
        raise click.ClickException(f"found {terminal.counted(count, 'problem')}")
    (terminal.tell if as_json else terminal.say)("ok: nothing is damaged")


@click.command()
@options.store
@options.some_partition
@click.option("--compress", is_flag=True, help="Rewrite every value with zstd.")
@click.option(
    "--where", type=options.NAME, metavar="EXPR", help="Drop the cleared samples whose tags match."
)
@click.option(
    "--max-cleared",
    metavar="SIZE",
    callback=options.byte_count,
    help="Drop the oldest cleared samples beyond a size, such as 10GB, or 0.",
)
def compact(
    store: str, partition: str | None, compress: bool, where: Any, max_cleared: int | None
) -> None:
    """Free dead space now. It is safe beside readers and writers, and safe to kill.

    Live samples always stay. So do those that keep_cleared has kept, unless --where or
    --max-cleared drops them, in PARTITION or in the whole store.

    \b
    Examples:
      tqlite compact runs/today --compress
      tqlite compact runs/today --where "step < 100" --max-cleared 10GB
    """
    with options.writing(store) as handle:
        samples.partitions(handle, partition, cleared=True)
        before, dropped = handle.read(queries.segment_totals)[1], 0
        if where:
            dropped += maintenance.drop_cleared(handle, partition, where)
        if max_cleared is not None:
            dropped += maintenance.trim_cleared(handle, partition, max_cleared)
        with terminal.progress("compacting") as progress:
            maintenance.compact(handle, compress=compress, progress=progress)
        _, after, live = handle.read(queries.segment_totals)
    if where or max_cleared is not None:
        terminal.say(f"dropped {terminal.counted(dropped, 'cleared sample')}")
    held = (
        f"; {terminal.size(after - live)} must wait for datasets or writers" if after > live else ""
    )
    terminal.say(f"segments went from {terminal.size(before)} to {terminal.size(after)}{held}")


@click.command()
@options.store
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
def takeover(store: str, yes: bool) -> None:
    """Declare the writing host of a shared disk dead, so that another may write.

    Only needed after a crash on a filesystem whose locks do not reach all hosts.

    \b
    Example:
      tqlite takeover /shared/runs/today
    """
    with options.writing(store) as handle:
        owner = handle.core.host.owner()
        if owner and not owner["closed"] and not yes:
            click.confirm(
                terminal.safe(
                    f"Has process {owner['pid']} on host {owner['name']!r} stopped for good?"
                ),
                abort=True,
            )
        handle.take_over()
    terminal.say("any host may write now")
