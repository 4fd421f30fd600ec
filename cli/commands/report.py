"""`tqlite report`."""

import functools
import os
from typing import Any

import click

from .. import choosing, options, terminal, tokens

_expression = functools.partial(click.option, type=options.name, metavar="EXPR")


@click.command("report")
@options.store
@options.some_partition
@options.output(default="report.html", show_default=True, help="The page to write.")
@_expression("--by", help="The step. Repeat it for what else tells curves apart.", multiple=True)
@_expression("--score", help="A sample's score. A per-token reward is summed.")
@_expression("--group", help="What the rollouts of one prompt in one step have in common.")
@_expression("--prompt", help="What tells a prompt from the others, in every step.")
@click.option(
    "--top",
    type=click.IntRange(1),
    default=5,
    show_default=True,
    metavar="N",
    help="How many of the best and of the worst samples a full page takes first.",
)
@options.where
@options.cleared
@options.tokenizer
@options.force
def command(
    store: str,
    output: str,
    by: tuple[str, ...],
    score: str | None,
    group: str | None,
    prompt: str | None,
    top: int,
    tokenizer: str | None,
    replace: bool,
    **choice: Any,
) -> None:
    """Write one HTML page with a run's curves, and its rollouts by step and by prompt.

    The step, score, group and prompt are found by their usual names, such as verl's. The page
    loads nothing, stays under 25 MB, and says what it leaves out.

    \b
    Examples:
      tqlite report runs/today --cleared --tokenizer Qwen/Qwen2.5-0.5B
      tqlite report runs/today train --by step --by data_source --score info.accuracy
    """
    from ..report import contents, inventory, page, roles  # Other commands start sooner.

    if os.path.lexists(output) and not (replace and os.path.isfile(output)):
        advice = "it is not a regular file" if replace else "pass --force to replace it"
        raise click.ClickException(f"{output!r} exists; {advice}")
    os.stat(os.path.dirname(output) or ".")
    partition, where, cleared = choice["partition"], choice["where"], choice["cleared"]
    asked = roles.Asked(by, score, group, prompt)
    with choosing.reading(store, choice) as opened:
        names = list(opened.partitions(cleared=cleared)) if partition is None else [partition]
        sources = [inventory.Source(opened, name, where, cleared) for name in names]
        for text in asked.texts():
            opened.scan(partition, fields=text, cleared=cleared, limit=0).close()
        notes = list(filter(None, [choosing.kept_note(opened, choice)]))
        filling = contents.Contents(tokens.Tokenizer(tokenizer) if tokenizer else None)
        html = page.render(sources, asked, filling, top, notes)
    with click.open_file(output, "w", encoding="utf-8", atomic=True) as file:
        file.write(html)
    terminal.tell(f"wrote {output}")
