"""What a dataset asks for: fields under new names, windows, tags and filters."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tqlite.catalog import queries
from tqlite.engine.handle import Handle
from tqlite.errors import InvalidInputError, InvalidTypeError, KeyNotFoundError, brief, listed
from tqlite.values import names, tags as tag_codec
from tqlite.values.names import Path
from tqlite.values.where import Test, Where, compile_where

KIND = "view"

Index = int | slice | list[int] | None


class Pick(NamedTuple):
    """A stored field, or a window of its rows, and the name that it is delivered under."""

    name: Path
    path: Path
    window: Index


def _picks(fields: Any) -> list[Pick]:
    if not isinstance(fields, Mapping):
        return [Pick(path, path, None) for path in dict.fromkeys(names.field_paths(fields))]
    picks = []
    for name, source in fields.items():
        windowed = (
            isinstance(source, tuple | list) and len(source) == 2 and not isinstance(source[1], str)
        )
        stored, index = (source[0], _index(name, source[1])) if windowed else (source, None)
        picks.append(Pick(names.field_paths([name])[0], names.field_paths([stored])[0], index))
    return picks


def _index(name: Any, index: Any) -> Index:
    try:
        if isinstance(index, slice):
            index.indices(0)
            return slice(
                *(
                    None if n is None else operator.index(n)
                    for n in (index.start, index.stop, index.step)
                )
            )
        index = index.tolist() if hasattr(index, "tolist") else index
        items = list(index) if isinstance(index, list | tuple | range) else [index]
        if not any(isinstance(item, bool) for item in items):
            numbers = list(map(operator.index, items))
            return numbers if isinstance(index, list | tuple | range) else numbers[0]
    except (TypeError, ValueError):
        pass
    raise InvalidTypeError(
        f"the index of field {name!r} must be an int, a slice or a list of ints, not {brief(index)}"
    )


@dataclass(frozen=True)
class View:
    partition: str
    picks: list[Pick] | None  # None: every field.
    tags: list[str]
    where: Where

    @classmethod
    def checked(cls, partition: Any, fields: Any, tags: Any, where: Where) -> "View":
        compile_where(where)
        picks = None if fields is None else _picks(fields)
        wanted = list(dict.fromkeys(names.check_names(tags or (), "tag name")))
        return cls(names.check_name(partition, "partition"), picks, wanted, where)

    def save(self, handle: Handle, name: str) -> None:
        name = names.check_name(name, "view name")
        if callable(self.where):
            raise InvalidTypeError(
                "a stored view cannot hold a function; give where as text or a mapping"
            )
        where = self.where
        if isinstance(where, Mapping):
            [where] = tag_codec.normalise([where])
            if type(where) is tag_codec.Extended:
                raise InvalidTypeError("a stored view's where can hold only JSON values")
        picks = [
            [
                new,
                path,
                {"slice": [index.start, index.stop, index.step]}
                if isinstance(index, slice)
                else index,
            ]
            for new, path, index in self.picks or ()
        ]
        body = {
            "partition": self.partition,
            "fields": None if self.picks is None else picks,
            "tags": self.tags,
            "where": where,
        }
        handle.write(lambda changes: changes.set_note(KIND, name, body))

    @classmethod
    def load(cls, handle: Handle, name: str) -> "View":
        views = handle.read(queries.notes, KIND)
        if name not in views:
            raise KeyNotFoundError(
                f"view {brief(name)} was not found; there are: {listed(list(views))}"
            )
        body = views[name]
        picks = body["fields"] and [
            Pick(
                tuple(new),
                tuple(path),
                slice(*index["slice"]) if isinstance(index, dict) else index,
            )
            for new, path, index in body["fields"]
        ]
        return cls(body["partition"], picks, body["tags"], body["where"])


@dataclass(frozen=True)
class Query:
    partition: str
    picks: list[Pick] | None
    tags: list[str]
    tests: list[Test]
    keys: list[str] | None
    skip_missing: bool
    cleared: bool

    @classmethod
    def checked(
        cls,
        handle: Handle,
        partition: Any,
        view: Any,
        fields: Any,
        tags: Any,
        keys: Any,
        where: Where,
        missing: str,
        cleared: bool,
    ) -> "Query":
        """With a view, `fields` choose among its own, and `tags` and `where` add to its own."""
        if missing not in ("error", "skip"):
            raise InvalidInputError(f"missing must be 'error' or 'skip', not {brief(missing)}")
        if partition is None and view is None:
            raise InvalidInputError("a dataset needs a partition or a view")
        base = View(partition, None, [], None) if view is None else View.load(handle, view)
        if partition not in (None, base.partition):
            raise InvalidInputError(
                f"view {view!r} is of partition {base.partition!r}, not {partition!r}"
            )
        own = View.checked(base.partition, fields, tags, where)
        picks = base.picks if own.picks is None else [_through(base, pick) for pick in own.picks]
        if keys is not None:  # A set has another order in each process.
            given = names.check_names(keys, "key")
            keys = (
                sorted(given) if isinstance(keys, set | frozenset) else list(dict.fromkeys(given))
            )
        tests = [test for test in map(compile_where, (base.where, where)) if test]
        wanted = list(dict.fromkeys(base.tags + own.tags))
        return cls(own.partition, picks, wanted, tests, keys, missing == "skip", bool(cleared))


def _through(view: View, pick: Pick) -> Pick:
    for own in view.picks or ():
        if own.name == pick.path:
            if own.window is not None and pick.window is not None:
                raise InvalidInputError(
                    f"field {names.shown(pick.path)!r} is a window already, and cannot be cut again"
                )
            return Pick(pick.name, own.path, own.window if pick.window is None else pick.window)
    return pick
