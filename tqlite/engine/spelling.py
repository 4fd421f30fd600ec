"""Refusing a name that no sample has, with the nearest one that some sample does."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tqlite.catalog import reads
from tqlite.disk.reader import Reader
from tqlite.engine.engine import Handle
from tqlite.engine.lookups import BUILT_IN, Lookups, despite_compaction
from tqlite.errors import FieldNotFoundError, brief, listed
from tqlite.values.batch import Batch
from tqlite.values.expressions import PRESENT, UNKNOWN, Expression, Name

_PAGE = 256  # The first page nearly always has every name.
_MOST_NAMES, _DEEPEST = 2000, 4  # Of those that are offered.


def check_in_store(
    handle: Handle, partition: str | None, expressions: Iterable[Expression], *, kept: bool
) -> None:
    def pages() -> Iterator[Batch]:
        scope = reads.Scope(reads.tables_for(kept=kept))
        for each in handle.read(lambda db: reads.chosen_partitions(db, partition, kept=kept)):
            yield from reads.pages(handle.read, each, scope, reads.STAMPED, _PAGE)

    despite_compaction(handle, lambda: check(handle.engine.reader, pages(), expressions))


def check(reader: Reader, pages: Iterable[Batch], expressions: Iterable[Expression]) -> None:
    """Where there are no samples, every name passes."""
    unseen = [each for each in expressions if each.names]
    if not unseen:
        return
    there: dict[str, None] = {}
    for page in pages:
        lookups = Lookups(reader, page)
        unseen = [rest for each in unseen if (rest := _not_seen(lookups, each)).names]
        if not unseen:
            return
        if len(there) < _MOST_NAMES:
            there |= dict.fromkeys([*_names_in(lookups, page), *BUILT_IN])
    if there:
        raise FieldNotFoundError(_message(unseen[0], list(there)))


def _not_seen(lookups: Lookups, expression: Expression) -> Expression:
    def is_here(name: Name) -> bool:
        return any(lookups.values(name._replace(function=PRESENT), range(len(lookups.tags))))

    if expression.whole_text and is_here(expression.whole_text):
        return expression._replace(names=())
    return expression._replace(names=tuple(each for each in expression.names if not is_here(each)))


def _names_in(lookups: Lookups, page: Batch) -> Iterator[str]:
    """Of its tags and fields, and of what is inside those of one sample of each kind."""
    for tag in {tuple(tag): tag for tag in lookups.tags}.values():
        yield from _dotted("", tag, _DEEPEST)
    for schema, row in {schema: row for row, schema in enumerate(page.schemas)}.items():
        for field in schema.fields:
            name = Name(field.path, only="field")
            [value] = lookups.values(name, [row]) if field.is_object else [UNKNOWN]
            yield from _dotted("", {str(name): value}, _DEEPEST)


def _dotted(prefix: str, value: Any, depth: int) -> Iterator[str]:
    if depth and isinstance(value, Mapping):
        for name, item in value.items():
            yield f"{prefix}{name}"
            yield from _dotted(f"{prefix}{name}.", item, depth - 1)


def _message(expression: Expression, there: list[str]) -> str:
    name = str(expression.names[0])
    nested = [each for each in there if each.endswith(f".{name}") or each.startswith(f"{name}.")]
    whole_text = str(expression.whole_text or name)
    near = difflib.get_close_matches(whole_text, there, 1, 0.8) if whole_text != name else []
    near = near or nested[:3] or difflib.get_close_matches(name, there, 1)
    missing = f"no sample has a tag or a field {brief(name)}"
    if expression.flaw and not near:
        return f"{missing}, and it is no expression: {expression.flaw}"
    if name in there or not near:
        return f"{missing}; there are: {listed(sorted(n for n in there if '.' not in n), 50)}"
    return f"{missing}; did you mean {' or '.join(map(brief, near))}?"
