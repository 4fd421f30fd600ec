"""A dataset's `transform`, and how it reaches a process that is not forked from this one.

`multiprocessing` pickles a function as its name. A closure or a lambda has none, and a function
that is defined in a notebook or under the main guard has one that the child lacks. Those travel
whole, by cloudpickle, which comes with tensordict.
"""

import functools
import io
import pickle
from collections.abc import Callable
from multiprocessing import context
from types import FunctionType
from typing import Any, NamedTuple

import torch

from tqlite.errors import InvalidTypeError, NeverStopping, brief
from tqlite.tensors import convert


class Transform(NeverStopping):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        if not callable(function):
            raise InvalidTypeError(f"transform must be callable, not {brief(function)}")
        super().__init__(function, "transform")

    def __getstate__(self) -> dict[str, Any]:
        if context.get_spawning_popen() is None:
            return vars(self)
        return vars(self) | {"function": _for_child(self.function)}


class _Pickle(NamedTuple):
    data: bytes
    shared: list[Any]  # What it refers to by position, for `multiprocessing` to pickle.


class _FirstThatLoads:
    """It is unpickled as what the first of its pickles that loads holds."""

    def __init__(self, pickles: list[_Pickle]) -> None:
        self._pickles = pickles

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, tuple(self._pickles)


def _for_child(function: Any) -> Any:
    """The name comes first: a function that travels whole takes copies of its globals along, and
    so would not see what a `worker_init_fn` sets."""
    import cloudpickle

    pickles, failure = [], ""
    for kind in (pickle.Pickler, cloudpickle.Pickler):
        try:
            pickles.append(_dump(kind, function))
        except Exception as error:  # An object's `__reduce__` may raise anything.
            failure = repr(error)  # Its traceback would hold the loader, and so keep its workers.
        if not failure and not _is_function_of_main(function):
            return function
    if not pickles:
        raise InvalidTypeError(
            "the function cannot be sent to another process, because of something that it uses "
            f"({failure}); have it make that on its first call"
        )
    return _FirstThatLoads(pickles)


def _is_function_of_main(function: Any) -> bool:
    if isinstance(function, functools.partial):
        function = function.func
    return isinstance(function, FunctionType) and function.__module__ == "__main__"


def _is_shared(value: object) -> bool:
    """Whether it must stay one thing for both processes, as a queue must. A transform may also be
    met again, through an object that holds its dataset."""
    if isinstance(value, torch.Tensor):
        return value.is_cpu and convert.is_dense(value) and value.is_shared()
    is_of_multiprocessing = str(type(value).__module__).startswith("multiprocessing.")
    is_of_ctypes = type(type(value)).__module__ == "_ctypes"  # As a `RawValue` is.
    return is_of_multiprocessing or is_of_ctypes or isinstance(value, Transform)


def _dump(kind: Any, function: Any) -> _Pickle:
    file, shared = io.BytesIO(), []

    class Pickler(kind):
        def persistent_id(self, value: object) -> int | None:
            if not _is_shared(value):
                return None
            shared.append(value)
            return len(shared) - 1

    Pickler(file).dump(function)
    return _Pickle(file.getvalue(), shared)


def _load(first: _Pickle, *others: _Pickle) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, position: int) -> Any:
            return first.shared[position]

    try:
        return Unpickler(io.BytesIO(first.data)).load()
    except AttributeError:  # This process's main module lacks the name.
        if not others:
            raise
    return _load(*others)
