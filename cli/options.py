"""The arguments and options that commands share. Their names are the library's keywords."""

import functools
import importlib
import re
from types import ModuleType

import click

import tqlite


def name(text: str) -> str:
    """A click type. Bytes that are not UTF-8 raise a `ValueError`, which makes a usage error."""
    return text.encode().decode()


def _partitions(context: click.Context, _: click.Parameter, start: str) -> list[str]:
    """For shell completion. Shells insert a name as it is, so only plain ones are offered."""
    try:
        with tqlite.open(context.params["store"] or "", readonly=True) as opened:
            names = opened.partitions(cleared=True)
    except (tqlite.TqliteError, OSError):
        return []
    return [each for each in names if each.startswith(start) and re.fullmatch(r"[\w./@+-]+", each)]


output = functools.partial(click.option, "--output", "-o", type=click.Path(), metavar="FILE")
store = click.argument("store", type=click.Path())
partition = click.argument("partition", type=name, shell_complete=_partitions)
some_partition = click.argument("partition", type=name, required=False, shell_complete=_partitions)
where = click.option(
    "--where",
    metavar="EXPR",
    help='Only the samples that match, as in "step == 140 and sum(rewards) < 0.5".',
)
cleared = click.option(
    "--cleared", is_flag=True, help="Also the samples that keep_cleared has kept."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON Lines.")
limit = click.option("--limit", type=click.IntRange(0), metavar="N", help="At most N samples.")
sort = click.option(
    "--sort",
    metavar="[-]EXPR",
    help="Order by a tag, a field or an expression; descending with a leading minus.",
)
fields = click.option(
    "--field",
    "fields",
    type=name,
    multiple=True,
    metavar="EXPR",
    callback=lambda _, __, names: names or None,
    help="Only this field, or an expression such as len(ids). Repeat it for more.",
)
tokenizer = click.option(
    "--tokenizer",
    metavar="NAME",
    help="Show token ids as text: a Hugging Face model's name, or a folder with a tokenizer.json.",
)
format = click.option(
    "--format",
    type=click.Choice(["jsonl", "parquet", "store"]),
    help="Default: by the name's ending; a store if it has none.",
)
yes = click.option("--yes", "-y", is_flag=True, help="Do not ask.")
force = click.option("--force", "replace", is_flag=True, help="Replace the output if it exists.")


def byte_count(_: click.Context, __: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)(i?)b?", text.lower())
    if not match:
        raise click.BadParameter(f"{text!r} is not a size such as 500MB or 2GiB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise click.ClickException(
            f"this needs {module}; install tqlite with its extra [{extra}]"
        ) from None
