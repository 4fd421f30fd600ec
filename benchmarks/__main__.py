"""Run the suites, each in a process of its own, and write one table and one chart."""

import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click

from .harness import Result, installed, shown

SUITES = (
    "kv",
    "trainer",
    "shapes",
    "sharing",
    "lmdb_kv",
    "loading",
    "workers",
    "preparing",
    "cold",
    "large",
    "checks",
    "buffers",
    "storage",
    "commands",
    "rollouts",
    "scale",
)
_IN_WORKERS = ("datasets", "lmdb", "tokenizers", "tqlite.data.dataset", "tqlite.store")


def _row(result: Result) -> str:
    ratio = "" if result.ratio is None else f"{result.ratio:.3g}x"
    target = "" if result.target is None else f"{result.target:g}x" + " **missed**" * result.missed
    versus = f"{result.versus} {shown(result.theirs, result.unit)}".strip()
    return (
        f"| {result.work} | {shown(result.ours, result.unit)} | {versus} | {ratio} | {target} | "
        f"{result.note} |"
    )


def _suite(name: str) -> list[Result]:
    # As in a script that imports all it needs, and starts DataLoader workers in the default way.
    multiprocessing.set_start_method(None, force=True)
    multiprocessing.set_forkserver_preload([f"benchmarks.{name}", *filter(installed, _IN_WORKERS)])
    results = []
    for result in importlib.import_module(f"benchmarks.{name}").run():
        print(_row(result), flush=True)
        results.append(result)
    return results


def _table(suites: dict[str, list[Result]]) -> str:
    lines = ["| work | tqlite | beside | ratio | target | also |", "|---|---|---|---|---|---|"]
    for name, results in suites.items():
        lines += [f"| **{name}** | | | | | |", *map(_row, results)]
    return "\n".join([*lines, ""])


def _chart(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    axes = Figure(figsize=(9, 1 + 0.2 * len(results)), layout="constrained").subplots()
    places, ratios = range(len(results)), [result.ratio or 1 for result in results]
    colours = ["#c53030" if result.missed else "#2b6cb0" for result in results]
    axes.barh(
        places,
        [ratio - 1 for ratio in ratios],
        left=1,
        color=colours,
        tick_label=[f"{r.work} / {r.versus}" for r in results],
    )
    axes.scatter(
        [result.target for result in results],
        places,
        marker="|",
        color="black",
        label="target",
        zorder=3,
    )
    axes.set(
        xscale="log", xlabel="times better than what it is compared with", ylim=(len(results), -1)
    )
    axes.tick_params(labelsize=8)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.legend()
    axes.figure.savefig(path, dpi=90)


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(SUITES))
@click.option(
    "--output", type=click.Path(path_type=Path), default="benchmark-results", show_default=True
)
def main(suites: tuple[str, ...], output: Path) -> None:
    """Time tqlite beside the peers that are installed. TMPDIR chooses the disk."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    results = {}
    for name in suites or SUITES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results[name] = pool.submit(
                importlib.import_module("benchmarks.__main__")._suite, name
            ).result()
    output.mkdir(parents=True, exist_ok=True)
    (output / "table.md").write_text(_table(results), encoding="utf-8")
    if installed("matplotlib") and (
        targeted := [r for each in results.values() for r in each if r.target and r.ratio]
    ):
        _chart(targeted, output / "chart.png")
    print(f"wrote {output}")


if __name__ == "__main__":
    main()
