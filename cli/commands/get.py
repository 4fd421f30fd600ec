"""`tqlite get`."""

from collections.abc import Iterator
from typing import Any

import click

import tqlite

from .. import choosing, display, options, terminal
from ..tokens import Tokenizer


@click.command("get")
@options.store
@options.partition
@click.argument("keys", type=options.name, nargs=-1)
@options.fields
@options.where
@options.sort
@options.limit
@options.cleared
@options.as_json
@options.tokenizer
@click.option("--full", is_flag=True, help="Print long text whole.")
@options.output(help="Save the values to a .pt or .npz file.")
@options.force
def command(
    store: str,
    keys: tuple[str, ...],
    as_json: bool,
    tokenizer: str | None,
    full: bool,
    output: str | None,
    replace: bool,
    **choice: Any,
) -> None:
    """Show the values of samples, chosen by key or by --where, --sort and --limit.

    Long values are summarised, and exact under --json. Pickled objects are never opened.

    \b
    Examples:
      tqlite get runs/today train sample-7 --field reward
      tqlite get runs/today train --cleared --where "step == 140" --tokenizer openai-community/gpt2
    """
    if bool(keys) == any(choice[name] is not None for name in ("where", "sort", "limit")):
        raise click.UsageError("choose samples either by KEYS, or by --where, --sort and --limit")
    if output is not None and as_json:
        raise click.UsageError("--output takes a .pt or .npz file, and does not go with --json")
    with (
        choosing.reading(store, choice) as opened,
        opened.scan(keys=keys or None, **choice) as samples,
    ):
        if output is not None:
            count = samples.save(output, replace=replace)
            terminal.tell(f"wrote {terminal.counted(count, 'sample')} to {output}")
            return
        count, decoder = 0, Tokenizer(tokenizer) if tokenizer else None
        for count, sample in enumerate(samples, 1):
            if as_json:
                terminal.write([_json_line(sample, decoder, choice)])
                continue
            if count > 1:
                terminal.say("")
            terminal.say(*_lines(sample, decoder, full, choice["sort"]))
        if not count and choice["limit"] != 0:
            raise click.ClickException("no sample matches")


def _json_line(sample: tqlite.Sample, tokenizer: Tokenizer | None, choice: dict[str, Any]) -> str:
    line = sample.as_json()
    del line["partition"]
    if tokenizer:
        texts = {path: tokenizer.text(path[-1], value) for path, value in sample.leaves.items()}
        line["text"] = display.nested({at: text for at, text in texts.items() if text is not None})
    return terminal.to_json(line | display.history(sample, choice["cleared"], choice["sort"]))


def _lines(
    sample: tqlite.Sample, tokenizer: Tokenizer | None, full: bool, sort: str | None
) -> Iterator[str]:
    yield display.title(sample)
    if history := display.history_text(sample):
        yield f"  {history}"
    if sort:
        yield f"  sorted by {display.sort_name(sort)}: {display.sort_text(sample)}"
    if sample.tag:
        yield f"  tag: {display.tag_text(sample.tag)}"
    for name, kind, text in display.readable(sample, tokenizer, full=full):
        first, *others = text.split("\n")
        yield f"  {name} ({kind}): {first}"
        yield from (f"    | {line}" for line in others)
