"""Expressions, for `where`, `sort`, `by` and `fields`. Text is parsed, and never run as code.

An expression is computed for many samples at once. Its value is `UNKNOWN` where a sample lacks a
name, or the types do not go together. `not` keeps that, as in SQL, and only true selects a sample.
"""

import ast
import enum
import functools
import json
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from tqlite.errors import InvalidTypeError, NeverStopping, UsageError, brief
from tqlite.values.tags import PLAIN, Copier, Tag

Where = Mapping[str, Any] | Callable[[Tag], Any] | str | None
Rows = Sequence[int]  # Ascending positions among some samples.

MAX_LENGTH = 100_000
MAX_DEPTH = 50

FUNCTIONS = ("sum", "mean", "min", "max", "len")
# What to make of a value that no function is applied to.
WHOLE = "whole"  # A tensor is a nested list.
SINGLE = "single"  # A field must hold one number or text.
SORTABLE = "sortable"  # A tensor counts as its sum.
PRESENT = "present"  # True, whatever it is.


class Unknown(enum.Enum):
    UNKNOWN = enum.auto()

    def __bool__(self) -> bool:
        return False


UNKNOWN = Unknown.UNKNOWN


class Name(NamedTuple):
    """What an expression asks of each sample."""

    steps: tuple[Any, ...]  # A tag's or a field's name, and then the keys and indexes inside it.
    function: str = WHOLE
    only: Literal["tag", "field"] | None = None

    def __str__(self) -> str:
        root, *inside = self.steps
        return str(root) + "".join(f".{at}" if type(at) is str else f"[{at!r}]" for at in inside)


class Samples(Protocol):
    @property
    def tags(self) -> list[Tag]: ...

    def values(self, name: Name, rows: Rows) -> list[Any]: ...


Compute = Callable[[Samples, Rows], list[Any]]


class Expression(NamedTuple):
    compute: Compute
    names: tuple[Name, ...] = ()
    whole_text: Name | None = None  # A sample that has this name has its value instead.
    flaw: str = ""  # Why its text could only be taken as a name.

    @property
    def roots(self) -> set[Any]:
        """The names of the tags or fields that it may read."""
        return {name.steps[0] for name in (*self.names, self.whole_text) if name}


def as_json(where: Where) -> Any:
    """A filter that means the same and can be stored, or None."""
    try:
        return None if callable(where) or json.loads(json.dumps(where)) != where else where
    except (TypeError, ValueError, RuntimeError):
        return None


def compile_where(where: Where) -> Expression | None:
    """An expression that is truthy for the samples that match, or None for no filter."""
    if where is None:
        return None
    if callable(where):
        test = NeverStopping(where, "the function given as where")
        return Expression(lambda samples, rows: [test(samples.tags[row]) for row in rows])
    if isinstance(where, Mapping):
        return _all_equal(Copier(any_object=True).copy(dict(where)))
    if not isinstance(where, str):
        raise InvalidTypeError(f"where must be a mapping, a function or text, not {brief(where)}")
    return _compiled_test(where)


@functools.lru_cache(maxsize=64)
def _compiled_test(where: str) -> Expression:
    parser = _Parser()
    try:
        return Expression(parser.test(_parsed(where), 0), tuple(parser.names))
    except _UNREADABLE as error:
        raise UsageError(
            f"cannot read where {brief(where)}: {_cause(error)}. Write comparisons joined by and, "
            "or, not, such as: sum(rewards) > 0.5 and split == 'train'"
        ) from None


def compile_value(text: str, function: str = WHOLE) -> Expression:
    """Names such as "reward/mean" are common, so the whole text is tried as a name first."""
    whole_text, parser = Name((text,), function), _Parser()
    try:
        computed = parser.value(_parsed(text), 0, function)
    except _UNREADABLE as error:
        return Expression(_lookup(whole_text), (whole_text,), flaw=_cause(error))
    if parser.names in ([], [whole_text]):
        return Expression(_lookup(whole_text), (whole_text,))

    def compute(samples: Samples, rows: Rows) -> list[Any]:
        named = samples.values(whole_text, rows)
        if set(map(type, named)) == {Unknown}:
            return computed(samples, rows)
        unnamed = [row for row, value in zip(rows, named, strict=True) if value is UNKNOWN]
        others = iter(computed(samples, unnamed))
        return [next(others) if value is UNKNOWN else value for value in named]

    return Expression(compute, tuple(parser.names), whole_text)


def compile_path(path: tuple[str, ...]) -> Expression:
    name = Name(path, only="field")
    return Expression(_lookup(name), (name,))


def _all_equal(wanted: dict[Any, Any]) -> Expression:
    names = tuple(Name((name,)) for name in wanted)
    parts = [
        _applied(operator.eq, _lookup(name), _constant(_comparable(value)), result=bool)
        for name, value in zip(names, wanted.values(), strict=True)
    ]
    return Expression(_joined(parts, decisive=False), names)


# Computing.


class _Sequence(list[Any]):
    """Equal to a list or a tuple of the same items, since a tag may hold a tuple as either."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and list(self) == list(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


def _comparable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _comparable(item) for name, item in value.items()}
    return _Sequence(map(_comparable, value)) if isinstance(value, list | tuple) else value


_COMPARABLE = PLAIN | {_Sequence}
_NO_RESULT = (TypeError, ValueError, ArithmeticError, RuntimeError)  # Arrays raise the last too.


def _lookup(name: Name) -> Compute:
    return lambda samples, rows: samples.values(name, rows)


def _constant(value: Any) -> Compute:
    return lambda _, rows: [value] * len(rows)


def _applied(
    function: Callable[..., Any], *operands: Compute, result: Callable[[Any], Any] = lambda x: x
) -> Compute:
    def for_one(*values: Any) -> Any:
        for value in values:
            if value is UNKNOWN:
                return UNKNOWN
        try:
            return result(function(*values))
        except _NO_RESULT:
            return UNKNOWN

    def compute(samples: Samples, rows: Rows) -> list[Any]:
        columns = [operand(samples, rows) for operand in operands]
        if all(_COMPARABLE.issuperset(map(type, column)) for column in columns):
            try:  # Several times faster.
                return list(map(function, *columns))
            except _NO_RESULT:
                pass
        return list(map(for_one, *columns))

    return compute


def _joined(parts: list[Compute], *, decisive: bool) -> Compute:
    """`or` if true is decisive, or else `and`. No part reads the samples that are decided."""
    if len(parts) == 1:
        return parts[0]

    def compute(samples: Samples, rows: Rows) -> list[Any]:
        outcomes: dict[int, Any] = dict.fromkeys(rows, decisive)
        undecided, unknown = rows, set[int]()
        for part in parts:
            results = part(samples, undecided)
            if UNKNOWN in results:
                unknown.update(r for r, v in zip(undecided, results, strict=True) if v is UNKNOWN)
            undecided = [r for r, v in zip(undecided, results, strict=True) if v is not decisive]
        outcomes.update(dict.fromkeys(undecided, not decisive))
        outcomes.update(dict.fromkeys(unknown.intersection(undecided), UNKNOWN))
        return list(outcomes.values())

    return compute


def _of_numbers(function: Callable[..., Any], *values: Any) -> Any:
    """Python would repeat a text that is multiplied, to any length."""
    for value in values:
        if not isinstance(value, int | float):
            raise TypeError
    return function(*values)


def _as_affixes(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


# Parsing.

_UNREADABLE = (SyntaxError, ValueError, RecursionError, MemoryError)
_WORDS = {"true": True, "false": False, "null": None}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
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
_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_METHODS: dict[str, Callable[[Any, Any], bool]] = {
    "startswith": lambda text, start: str.startswith(text, _as_affixes(start)),
    "endswith": lambda text, end: str.endswith(text, _as_affixes(end)),
}


def _parsed(text: str) -> ast.expr:
    if len(text) > MAX_LENGTH:
        raise ValueError(f"it is over {MAX_LENGTH} characters long")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(text.strip(), mode="eval").body


def _cause(error: Exception) -> str:
    return error.msg if isinstance(error, SyntaxError) else str(error) or "it nests too deeply"


class _Parser:
    def __init__(self) -> None:
        self.names: list[Name] = []

    def test(self, node: ast.expr, depth: int) -> Compute:
        """It gives True, False or `UNKNOWN`."""
        _check_depth(depth)
        if isinstance(node, ast.BoolOp):
            parts = [self.test(value, depth + 1) for value in node.values]
            return _joined(parts, decisive=isinstance(node.op, ast.Or))
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return _applied(operator.not_, self.test(node.operand, depth + 1))
        if isinstance(node, ast.Compare):
            sides = [node.left, *node.comparators]
            comparison = functools.partial(self._comparison, depth + 1)
            return _joined(list(map(comparison, sides, node.ops, sides[1:])), decisive=False)
        if _is_name(node) or isinstance(node, ast.Call):  # Such as `done`.
            return _applied(bool, self.value(node, depth, SINGLE))
        raise ValueError(f"{_quoted(node)} is not a comparison")

    def _comparison(self, depth: int, left: ast.expr, op: ast.cmpop, right: ast.expr) -> Compute:
        is_identity = isinstance(op, ast.Is | ast.IsNot)
        if is_identity and not isinstance(_literal(right), bool | None):
            raise ValueError("`is` only goes with None, True and False")
        is_membership = isinstance(op, ast.In | ast.NotIn)
        are_whole = is_identity or (not is_membership and any(map(_is_list_or_null, (left, right))))
        names_before = len(self.names)
        operands = (
            self.value(left, depth, WHOLE if are_whole else SINGLE),
            self.value(right, depth, WHOLE if are_whole or is_membership else SINGLE),
        )
        if len(self.names) == names_before:
            raise ValueError("a comparison names nothing (write a name with spaces as tag['a b'])")
        return _applied(_COMPARISONS[type(op)], *operands, result=bool)

    def value(self, node: ast.expr, depth: int, function: str) -> Compute:
        """`function` is applied to the node if that is a name."""
        _check_depth(depth)
        if _is_name(node):
            self.names.append(_name(node, function))
            return _lookup(self.names[-1])
        if isinstance(node, ast.Call):
            return self._call(node, depth + 1)
        if isinstance(node, ast.BinOp | ast.UnaryOp) and type(node.op) in _ARITHMETIC:
            nodes = [node.left, node.right] if isinstance(node, ast.BinOp) else [node.operand]
            if isinstance(node, ast.BinOp) or not isinstance(node.operand, ast.Constant):
                arithmetic = functools.partial(_of_numbers, _ARITHMETIC[type(node.op)])
                return _applied(arithmetic, *(self.value(n, depth + 1, SINGLE) for n in nodes))
        elif isinstance(node, ast.BoolOp | ast.Compare | ast.UnaryOp):
            return self.test(node, depth + 1)
        return _constant(_literal(node))

    def _call(self, node: ast.Call, depth: int) -> Compute:
        called = node.func
        if len(node.args) == 1 and not node.keywords:
            [argument] = node.args
            if isinstance(called, ast.Name) and called.id in FUNCTIONS and _is_name(argument):
                return self.value(argument, depth, called.id)
            if isinstance(called, ast.Attribute) and called.attr in _METHODS:
                operands = (self.value(each, depth, SINGLE) for each in (called.value, argument))
                return _applied(_METHODS[called.attr], *operands)
        raise ValueError(
            f"{_quoted(node)} is not {', '.join(FUNCTIONS)} of one name, nor startswith or endswith"
        )


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"it nests deeper than {MAX_DEPTH} levels")


def _quoted(node: ast.expr) -> str:
    return brief(ast.unparse(node))


def _is_name(node: ast.expr) -> bool:
    named = isinstance(node, ast.Name) and node.id not in _WORDS
    return named or isinstance(node, ast.Attribute | ast.Subscript)


def _is_list_or_null(node: ast.expr) -> bool:
    return isinstance(node, ast.Tuple | ast.List) or ast.unparse(node) in ("None", "null")


def _name(node: ast.expr, function: str) -> Name:
    """`name`, `name.inner`, `name[0]`, `tag['any text']` or `field['any text']`."""
    steps: list[Any] = []
    is_quoted = False
    while isinstance(node, ast.Attribute | ast.Subscript):
        is_quoted = isinstance(node, ast.Subscript)
        steps.insert(0, _literal(node.slice) if isinstance(node, ast.Subscript) else node.attr)
        node = node.value
    if not isinstance(node, ast.Name):
        raise ValueError(f"{_quoted(node)} is not the name of a tag or a field")
    if _Sequence in map(type, steps):
        raise ValueError("an index is one number or text, as in name[0][1]")
    if is_quoted and node.id in ("tag", "field"):
        return Name(tuple(steps), function, "tag" if node.id == "tag" else "field")
    return Name((node.id, *steps), function)


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return _Sequence(map(_literal, node.elts))
    if isinstance(node, ast.Name) and node.id in _WORDS:
        return _WORDS[node.id]
    if isinstance(node, ast.Constant) and isinstance(node.value, str | int | float | None):
        return node.value
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub | ast.UAdd):
        return ast.literal_eval(node)
    raise ValueError(f"{_quoted(node)} is not a name, a number, a quoted string or a list")
