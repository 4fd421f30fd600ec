"""The arguments and options that commands share, and opening what they name."""

import contextlib
import importlib
import os
import re
from collections.abc import Iterator
from typing import Any

import click

from tqlite.disk import files
from tqlite.engine.handle import Handle, Options
from tqlite.errors import AlreadyExistsError, InvalidInputError
from tqlite.values.names import check_name
from tqlite.values.where import compile_where


class _Name(click.ParamType):  # type: ignore[type-arg]
    name = "name"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return (
                compile_where(value)
                if param and param.name == "where"
                else check_name(value, "name")
            )
        except InvalidInputError as error:
            self.fail(str(error), param, ctx)


NAME = _Name()

store = click.argument("store", type=click.Path())
partition = click.argument("partition", type=NAME)
some_partition = click.argument("partition", type=NAME, required=False)
where = click.option(
    "--where",
    type=NAME,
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
    "--field", "fields", type=NAME, multiple=True, help="Only this field. Repeat it for more."
)
tokenizer = click.option(
    "--tokenizer",
    metavar="NAME",
    help="Show token ids as text: a Hugging Face model's name, or a folder with a tokenizer.json.",
)
force = click.option("--force", is_flag=True, help="Replace the output if it exists.")


def byte_count(_: click.Context, __: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)(i?)b?", text.lower())
    if not match:
        raise click.BadParameter(f"{text!r} is not a size such as 500MB or 2GiB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def reading(path: str) -> contextlib.closing[Handle]:
    return contextlib.closing(Handle(path, Options(readonly=True)))


def writing(path: str, *, create: bool = False) -> contextlib.closing[Handle]:
    return contextlib.closing(Handle(path, Options(), create=create))


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise click.ClickException(
            f"this needs {module}; install tqlite with its extra [{extra}]"
        ) from None


@contextlib.contextmanager
def new_file(path: str, *, replace: bool) -> Iterator[str]:
    """A draft to write, which gets the name `path` only once it is whole."""
    if os.path.lexists(path) and not replace:
        raise AlreadyExistsError(
            f"{path!r} exists; choose another name, or pass --force to replace it"
        )
    path = os.path.realpath(path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise AlreadyExistsError(f"{path!r} is not a regular file, so it is not replaced")
    if not os.path.isdir(os.path.dirname(path)):
        raise FileNotFoundError(f"there is no directory {os.path.dirname(path)!r} to write to")
    draft = os.path.join(os.path.dirname(path), f".tqlite-{os.urandom(4).hex()}.tmp")
    try:
        yield draft
        files.sync_path(draft)
        files.rename(draft, path)
    finally:
        files.remove(draft)
