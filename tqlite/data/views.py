"""What a dataset asks for: fields under new names, windows, tags and filters."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tqlite.catalog import reads
from tqlite.data.windows import Window
from tqlite.engine.engine import Handle
from tqlite.errors import (
    FieldNotFoundError,
    InvalidInputError,
    InvalidTypeError,
    KeyNotFoundError,
    brief,
    listed,
)
from tqlite.values import names, tags as tag_codec
from tqlite.values.expressions import Expression, Where, compile_where
from tqlite.values.names import FieldPath

KIND = "view"


class Pick(NamedTuple):
    """A stored field, or a window of its rows, and the name that it is delivered under."""

    name: FieldPath
    path: FieldPath
    window: Window | None


def _picks(fields: Any) -> list[Pick]:
    if not isinstance(fields, Mapping):
        return [Pick(path, path, None) for path in dict.fromkeys(names.field_paths(fields))]
    picks = []
    for name, source in fields.items():
        is_pair = isinstance(source, tuple | list) and len(source) == 2
        windowed = is_pair and not isinstance(source[1], str)
        stored, index = (source[0], Window.checked(name, source[1])) if windowed else (source, None)
        picks.append(Pick(names.field_paths([name])[0], names.field_paths([stored])[0], index))
    return picks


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
        picks = [[new, path, window and window.as_json()] for new, path, window in self.picks or ()]
        body = {
            "partition": self.partition,
            "fields": None if self.picks is None else picks,
            "tags": self.tags,
            "where": where,
        }
        handle.write(lambda changes: changes.set_note(KIND, name, body))

    @classmethod
    def load(cls, handle: Handle, name: str) -> "View":
        views = handle.read(reads.notes, KIND)
        if name not in views:
            raise KeyNotFoundError(
                f"view {brief(name)} was not found; there are: {listed(list(views))}"
            )
        body = views[name]
        picks = body["fields"] and [
            Pick(tuple(new), tuple(path), None if window is None else Window.from_json(window))
            for new, path, window in body["fields"]
        ]
        return cls(body["partition"], picks, body["tags"], body["where"])


@dataclass(frozen=True)
class Query:
    partition: str
    picks: list[Pick] | None
    tags: list[str]
    tests: list[Expression]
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
        names.check_choice("missing", missing, ("error", "skip"))
        if partition is None and view is None:
            raise InvalidInputError("a dataset needs a partition or a view")
        base = View(partition, None, [], None) if view is None else View.load(handle, view)
        if partition not in (None, base.partition):
            raise InvalidInputError(
                f"view {view!r} is of partition {base.partition!r}, not {partition!r}"
            )
        asked = View.checked(base.partition, fields, tags, where)
        picks = base.picks
        if asked.picks is not None:
            picks = [each for pick in asked.picks for each in _through(base, pick)]
        if isinstance(keys, set | frozenset):  # A set has another order in each process.
            keys = sorted(names.check_names(keys, "key"))
        elif keys is not None:
            keys = names.check_names(keys, "key")
        tests = [test for test in map(compile_where, (base.where, where)) if test]
        wanted = list(dict.fromkeys(base.tags + asked.tags))
        return cls(asked.partition, picks, wanted, tests, keys, missing == "skip", bool(cleared))


def _through(view: View, pick: Pick) -> list[Pick]:
    """What a pick among a view's fields means in stored ones."""
    if view.picks is None:
        return [pick]
    picks = []
    for viewed in view.picks:
        shared = min(len(viewed.name), len(pick.path))
        if viewed.name[:shared] != pick.path[:shared]:
            continue
        if viewed.window is not None and pick.window is not None:
            raise InvalidInputError(
                f"field {names.shown(pick.path)!r} is a window already, and cannot be cut again"
            )
        name, path = pick.name + viewed.name[shared:], viewed.path + pick.path[shared:]
        picks.append(Pick(name, path, viewed.window or pick.window))
    if not picks:
        raise FieldNotFoundError(
            f"field {names.shown(pick.path)!r} was not found in the view, which has: "
            f"{listed([names.shown(viewed.name) for viewed in view.picks], 30)}"
        )
    return picks
