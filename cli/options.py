"""The arguments and options that commands share. Their names are the library's keywords."""

import functools
import importlib
import re
from types import ModuleType

import click


def name(text: str) -> str:
    """A click type. Bytes that are not UTF-8 raise a `ValueError`, which makes a usage error."""
    return text.encode().decode()


output = functools.partial(click.option, "--output", "-o", type=click.Path(), metavar="FILE")
store = click.argument("store", type=click.Path())
partition = click.argument("partition", type=name)
some_partition = click.argument("partition", type=name, required=False)
where = click.option(
    "--where",
    metavar="EXPR",
    help='Only samples whose tags match, as in "step == 140 and score < 0.5".',
)
cleared = click.option(
    "--cleared", is_flag=True, help="Also the samples that keep_cleared has kept."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON Lines.")
limit = click.option("--limit", type=click.IntRange(0), metavar="N", help="At most N samples.")
sort = click.option(
    "--sort",
    metavar="[-]NAME",
    help="Order by a tag, a field or `key`; descending with a leading minus.",
)
fields = click.option(
    "--field",
    "fields",
    type=name,
    multiple=True,
    callback=lambda _, __, names: names or None,
    help="Only this field. Repeat it for more.",
)
tokenizer = click.option(
    "--tokenizer",
    metavar="NAME",
    help="Show token ids as text: a Hugging Face model's name, or a folder with a tokenizer.json.",
)
by = click.option(
    "--by", type=name, metavar="TAG", help="Group the samples by a tag, such as the step."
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
