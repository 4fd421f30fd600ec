"""Running a put's `data_parser`."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tensordict import is_tensor_collection

from tqlite.errors import InvalidInputError, InvalidTypeError, NeverStopping, brief, listed
from tqlite.private.nested import is_jagged
from tqlite.tensors.encode import Columns, Single, batch_columns


def parse(columns: Columns, count: int, data_parser: Callable[[Any], Any]) -> Columns:
    if not callable(data_parser):
        raise InvalidTypeError(f"data_parser must be callable, not {brief(data_parser)}")
    given, data_parser = _plain(columns), NeverStopping(data_parser, "data_parser")
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        looping = False
    else:
        looping = True
    if looping:  # The parser may call `asyncio.run`, which needs a thread with no loop.
        with ThreadPoolExecutor(1, "tqlite-parser") as thread:
            parsed = thread.submit(data_parser, given).result()
    else:
        parsed = data_parser(given)
    if not isinstance(parsed, Mapping) and not is_tensor_collection(parsed):
        raise InvalidTypeError(f"data_parser must return a dict, not {brief(parsed)}")
    if set(parsed.keys()) != set(columns):
        raise InvalidInputError(
            f"data_parser must not change the fields: it got {listed(list(columns))}, "
            f"and returned {listed(list(parsed.keys()))}"
        )
    try:
        return batch_columns(parsed, count)
    except InvalidInputError as error:
        raise type(error)(f"in what data_parser returned, {error}") from None


def some_rows(column: Any, positions: list[int]) -> Any:
    if type(column) is dict:
        return {name: some_rows(inner, positions) for name, inner in column.items()}
    rows = _plain(column)
    return [rows[at] for at in positions]


def _plain(column: Any) -> Any:
    if type(column) is dict:
        return {name: _plain(inner) for name, inner in column.items()}
    if type(column) is Single:
        return column.tensor.unsqueeze(0)
    return list(column.unbind()) if is_jagged(column) else column
