"""`tqlite get`."""

import os
from collections.abc import Iterable
from typing import Any

import click

from tqlite.disk.locks import Pin
from tqlite.values.names import nest

from .. import display, options, samples, terminal
from ..formats import tensor_files
from ..samples import Sample


@click.command()
@options.store
@options.partition
@click.argument("keys", type=options.NAME, nargs=-1)
@options.fields
@options.where
@options.sort
@options.limit
@options.cleared
@options.as_json
@options.tokenizer
@click.option("--full", is_flag=True, help="Print long text whole.")
@click.option(
    "--output",
    "-o",
    type=click.Path(),
    metavar="FILE",
    help="Save the values to a .pt or .npz file.",
)
@options.force
def get(
    store: str,
    partition: str,
    keys: tuple[str, ...],
    fields: tuple[str, ...],
    where: Any,
    sort: str | None,
    limit: int | None,
    cleared: bool,
    as_json: bool,
    tokenizer: str | None,
    full: bool,
    output: str | None,
    force: bool,
) -> None:
    """Show the values of samples, chosen by key or by --where, --sort and --limit.

    Long values are summarised, and exact under --json. Pickled objects are never opened.

    \b
    Examples:
      tqlite get runs/today train sample-7 --field reward
      tqlite get runs/today train --cleared --where "step == 140" --tokenizer openai-community/gpt2
    """
    if bool(keys) == bool(where or sort or limit is not None):
        raise click.UsageError("choose samples either by KEYS, or by --where, --sort and --limit")
    save = output and tensor_files.WRITERS.get(os.path.splitext(output)[1].lower())
    if output is not None and (not save or as_json):
        raise click.UsageError(
            "--output takes a .pt or .npz file, and does not go with --json; see also `tqlite "
            "export`"
        )
    with options.reading(store) as handle:
        detokenize = display.detokenizer(tokenizer)
        with Pin(handle.path):
            pages: Iterable[Any]
            if keys:
                pages = [samples.by_keys(handle, partition, keys, cleared=cleared)]
                samples.check_fields(
                    fields, {path for layout in pages[0].rows.layouts for path in layout.places}
                )
            else:
                pages = samples.chosen(handle, partition, where, sort, limit, cleared=cleared)
                samples.check_fields(fields, samples.paths_in(handle, partition, cleared=cleared))
            found = (
                sample for part in samples.read(handle, partition, pages, fields) for sample in part
            )
            if output and save:
                with options.new_file(output, replace=force) as draft:
                    count = save(draft, found)
                terminal.tell(f"wrote {terminal.counted(count, 'sample')} to {output}")
                return
            count = 0
            for count, sample in enumerate(found, 1):
                if as_json:
                    terminal.write([_json_line(sample, detokenize if tokenizer else None, cleared)])
                else:
                    terminal.say(*[""] * (count > 1), *_lines(sample, detokenize, full))
            if not count and limit != 0:
                raise click.ClickException(
                    "no sample matches" + ("" if cleared else "; --cleared also looks at kept ones")
                )


def _json_line(sample: Sample, detokenize: display.Detokenize | None, cleared: bool) -> str:
    line: dict[str, Any] = {"key": sample.key, "tag": display.plain_tag(sample.tag)}
    line["fields"] = nest({path: display.plain(value) for path, value in sample.fields.items()})
    if detokenize:
        texts = {path: detokenize(path, value) for path, value in sample.fields.items()}
        line["text"] = nest({path: text for path, text in texts.items() if text is not None})
    return terminal.to_json(line | ({"cleared": sample.cleared} if cleared else {}))


def _lines(sample: Sample, detokenize: display.Detokenize, full: bool) -> Iterable[str]:
    yield sample.key + (" (cleared)" if sample.cleared else "")
    if sample.tag:
        yield f"  tag: {display.tag_text(sample.tag)}"
    for path, value in sample.fields.items():
        kind, text = display.readable(path, value, detokenize, full=full)
        first, *others = text.split("\n")
        yield f"  {display.dotted(path)} ({kind}): {first}"
        yield from (f"    | {line}" for line in others)
