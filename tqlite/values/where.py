"""Filters on tags. Text is parsed into comparisons, and never run as code.

A comparison is true, false or unknown (None): unknown when the sample lacks the tag, or the types
cannot be compared. `not` keeps unknown, as in SQL, and only true selects a sample.
"""

import ast
import json
import operator
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from tqlite.errors import InvalidTypeError, NeverStopping, UsageError, brief
from tqlite.values.tags import Copier, Tag

Where = Mapping[str, Any] | Callable[[Tag], Any] | str | None
Test = Callable[[Tag], Any]

MAX_LENGTH = 100_000
MAX_DEPTH = 50

_WORDS = {"true": True, "false": False, "null": None}
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, group: item in group,
    ast.NotIn: lambda item, group: item not in group,
}


class _Sequence(list[Any]):
    """Equal to a list or a tuple of the same items, since a tag may hold a tuple as either."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and list(self) == list(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


def _comparable(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _comparable(item) for name, item in value.items()}
    return _Sequence(map(_comparable, value)) if isinstance(value, list | tuple) else value


def as_json(where: Where) -> Any:
    """A filter that means the same and can be stored, or None."""
    try:
        return None if callable(where) or json.loads(json.dumps(where)) != where else where
    except (TypeError, ValueError, RuntimeError):
        return None


def compile_where(where: Where) -> Test | None:
    """A function whose result is truthy for the tags that match, or None for no filter."""
    if where is None:
        return None
    if callable(where):
        return NeverStopping(where, "the function given as where")
    if isinstance(where, Mapping):
        plain = Copier(any_object=True).copy(dict(where))
        wanted = {name: _comparable(value) for name, value in plain.items()}.items()
        return lambda tag: wanted <= tag.items()
    if not isinstance(where, str):
        raise InvalidTypeError(f"where must be a mapping, a function or text, not {brief(where)}")
    if len(where) > MAX_LENGTH:
        raise UsageError(f"where is over {MAX_LENGTH} characters long")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(where.strip(), mode="eval")
        return _test(tree.body, 0)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        cause = error.msg if isinstance(error, SyntaxError) else str(error) or "it nests too deeply"
        raise UsageError(
            f"cannot read where {brief(where)}: {cause}. Write comparisons joined by and, or, not, "
            "such as: score > 0.5 and split == 'train'"
        ) from None


def _test(node: ast.expr, depth: int) -> Test:
    if depth > MAX_DEPTH:
        raise ValueError(f"it nests deeper than {MAX_DEPTH} levels")
    if isinstance(node, ast.BoolOp):
        parts = [_test(value, depth + 1) for value in node.values]
        return _joined(parts, decisive=isinstance(node.op, ast.Or))
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        inner = _test(node.operand, depth + 1)
        return lambda tag: None if (result := inner(tag)) is None else not result
    if isinstance(node, ast.Compare):
        sides = [node.left, *node.comparators]
        parts = list(map(_comparison, sides, node.ops, sides[1:]))
        return parts[0] if len(parts) == 1 else _joined(parts, decisive=False)
    if _is_tag(node):  # A bare name, such as `done`.
        return _guarded(lambda value, _: bool(value), _lookup(node), lambda _: None)
    raise ValueError(f"{brief(ast.unparse(node))} is not a comparison")


def _joined(parts: list[Test], *, decisive: bool) -> Test:
    def test(tag: Tag) -> bool | None:
        outcome: bool | None = not decisive
        for part in parts:
            result = part(tag)
            if result is decisive:
                return decisive
            if result is None:
                outcome = None
        return outcome

    return test


def _comparison(left: ast.expr, op: ast.cmpop, right: ast.expr) -> Test:
    if not _is_tag(left) and not _is_tag(right):
        raise ValueError("a comparison names no tag (write a name with spaces as tag['a name'])")
    if isinstance(op, ast.Is | ast.IsNot) and not isinstance(_literal(right), bool | None):
        raise ValueError("`is` only goes with None, True and False")
    return _guarded(_OPERATORS[type(op)], _operand(left), _operand(right))


def _guarded(compare: Callable[[Any, Any], Any], left: Test, right: Test) -> Test:
    def test(tag: Tag) -> Any:
        try:
            return bool(compare(left(tag), right(tag)))
        except (LookupError, TypeError, ValueError, RuntimeError):  # The last two are of arrays.
            return None

    return test


def _is_tag(node: ast.expr) -> bool:
    named = isinstance(node, ast.Name) and node.id not in _WORDS
    return named or isinstance(node, ast.Attribute | ast.Subscript)


def _operand(node: ast.expr) -> Test:
    if _is_tag(node):
        return _lookup(node)
    value = _literal(node)
    return lambda _: value


def _lookup(node: ast.expr) -> Test:
    """`name`, `name.inner`, `name[0]`, or `tag['any text']`."""
    steps: list[Any] = []
    while isinstance(node, ast.Attribute | ast.Subscript):
        quoted = isinstance(node, ast.Subscript)
        steps.insert(0, _literal(node.slice) if isinstance(node, ast.Subscript) else node.attr)
        node = node.value
    if not isinstance(node, ast.Name):
        raise ValueError(f"{brief(ast.unparse(node))} is not the name of a tag")
    if not (node.id == "tag" and steps and quoted):
        steps.insert(0, node.id)
    if len(steps) == 1:
        return operator.itemgetter(steps[0])

    def descend(value: Any) -> Any:
        for step in steps:
            value = value[step]
        return value

    return descend


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return _Sequence(map(_literal, node.elts))
    if isinstance(node, ast.Name) and node.id in _WORDS:
        return _WORDS[node.id]
    if isinstance(node, ast.Constant) and isinstance(node.value, str | int | float | None):
        return node.value
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub | ast.UAdd):
        return ast.literal_eval(node)
    raise ValueError(f"{brief(ast.unparse(node))} is not a number, a quoted string or a list")
