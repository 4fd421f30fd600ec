"""Every use of torch's and tensordict's private parts. The public constructors cost more than a
small read does; the tests compare each shortcut with the public route."""

import contextlib
import functools
import io
import itertools
import operator
import pickle
import weakref
from collections.abc import Callable, Iterable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict
from torch.nested._internal.nested_tensor import NestedTensor
from torch.utils.data._utils import collate as collation
from torch.utils.data.dataloader import _BaseDataLoaderIter

_ITEM = vars(NonTensorData(data=None))

Jagged = NestedTensor
COLLATORS = collation.default_collate_fn_map
collate, stack_as_torch = collation.collate, collation.collate_tensor_fn


def is_jagged(value: object) -> bool:
    return type(value) is NestedTensor


@functools.lru_cache(maxsize=4096)
def _length(length: int) -> torch.Tensor:
    with torch.inference_mode(False):  # It is shared by all results, whatever mode they are in.
        return torch.zeros(length, 0, device="cpu")


def jagged(
    values: torch.Tensor, offsets: torch.Tensor, dimension: int, shortest: int, longest: int
) -> torch.Tensor:
    """Without the extreme lengths, `to_padded_tensor` would pad to the wrong width."""
    try:
        nested = NestedTensor(values, offsets, _ragged_idx=dimension + 1)
    except TypeError as error:
        if "KeyboardInterrupt" in str(error):  # torch takes Ctrl-C here for a wrong argument.
            raise KeyboardInterrupt from None
        raise
    nested._metadata_cache = {"min_seqlen": _length(shortest), "max_seqlen": _length(longest)}
    return nested


def jagged_parts(nested: Any) -> tuple[torch.Tensor, list[int], list[int], int]:
    """Its values, each row's start and length in them, and the ragged dimension of a row.

    Not `.shape`, which is wrong once a caller has patched `_ragged_idx`.
    """
    *starts, end = nested._offsets.tolist()
    if nested._lengths is None:
        lengths = list(map(operator.sub, [*starts[1:], end], starts))
    else:
        lengths = nested._lengths.tolist()
    return nested._values, starts, lengths, nested._ragged_idx - 1


def jagged_shapes(nested: Any) -> list[tuple[int, ...]]:
    """Of its rows, without making them."""
    values, _, lengths, ragged = jagged_parts(nested)
    before, after = tuple(values.shape[:ragged]), tuple(values.shape[ragged + 1 :])
    return [(*before, length, *after) for length in lengths]


def jagged_values(nested: Any) -> torch.Tensor:
    return nested._values  # type: ignore[no-any-return]


def jagged_tensors(nested: Any) -> list[torch.Tensor]:
    """All that it is made of."""
    return [part for part in (nested._values, nested._offsets, nested._lengths) if part is not None]


def jagged_mapped(nested: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """The same jagged tensor, made of changed parts."""
    lengths = None if nested._lengths is None else change(nested._lengths)
    parts = change(nested._values), change(nested._offsets)
    changed = NestedTensor(*parts, lengths=lengths, _ragged_idx=nested._ragged_idx)
    changed._metadata_cache = dict(nested._metadata_cache)
    return changed


def reduce_jagged(nested: Any) -> Any:
    """For a pickler. torch's own way imports its compiler, which takes over a second."""
    if nested._lengths is not None or nested.requires_grad or not nested.is_cpu:
        return nested.__reduce_ex__(5)
    if len(nested._metadata_cache) == 2:
        extremes = [nested._metadata_cache[name].shape[0] for name in ("min_seqlen", "max_seqlen")]
    else:
        lengths = jagged_parts(nested)[2] or [0]
        extremes = [min(lengths), max(lengths)]
    return jagged, (nested._values, nested._offsets, nested._ragged_idx - 1, *extremes)


def jagged_cut(nested: Any, parts: Iterable[slice]) -> list[torch.Tensor]:
    """Copies of runs of rows, from a jagged tensor without holes."""
    values, starts, all_lengths, dimension = jagged_parts(nested)
    cut = []
    for part in parts:
        lengths = all_lengths[part]
        offsets = torch.tensor([0, *itertools.accumulate(lengths)], device=values.device)
        rows = values.narrow(dimension, starts[part.start], sum(lengths)).clone()
        cut.append(jagged(rows, offsets, dimension, min(lengths), max(lengths)))
    return cut


def hold_mapped(view: TensorDict, entries: dict[tuple[str, ...], torch.Tensor]) -> None:
    """Make these the tensors of a TensorDict that is locked as a memory-mapped one is."""
    if not entries:
        view._tensordict.clear()
    nodes = {id(view): view}
    for path, tensor in entries.items():
        node = view
        for name in path[:-1]:
            node = node._tensordict.setdefault(
                name, TensorDict(batch_size=view.batch_size, device="cpu")
            )
            nodes[id(node)] = node
        node._tensordict[path[-1]] = tensor
    for node in nodes.values():
        node._is_memmap = node._is_locked = True
        node._erase_cache()


def entries(values: Any) -> dict[Any, Any]:
    """Of a dict, or of a plain TensorDict."""
    return values if type(values) is dict else values._tensordict


def tensordict(columns: dict[str, Any], batch_size: torch.Size) -> TensorDict:
    """Nested dicts become nested TensorDicts."""
    return TensorDict._new_unsafe(columns, batch_size)  # type: ignore[no-any-return,attr-defined]


def object_stack(values: Iterable[Any]) -> NonTensorStack:
    """One item a value, whatever the value: `from_list` would turn lists into dimensions."""
    items, new, assign = [], object.__new__, object.__setattr__
    held, empty = _ITEM["_non_tensordict"], vars(_ITEM["_tensordict"])
    entries = type(empty["_tensordict"])
    for value in values:
        item, inner = new(NonTensorData), new(TensorDict)
        assign(inner, "__dict__", {**empty, "_tensordict": entries()})
        assign(
            item,
            "__dict__",
            {**_ITEM, "_tensordict": inner, "_non_tensordict": {**held, "data": value}},
        )
        items.append(item)
    stack = NonTensorStack(items[0])
    stack.tensordicts, stack._batch_size = items, torch.Size([len(items)])
    return stack


def group_store() -> Any:
    """The key-value store in which the default process group met."""
    return torch.distributed.distributed_c10d._get_default_store()


def has_workers(iterator: Any) -> bool:
    """Whether this is a `DataLoader`'s iterator, and one that reads in workers."""
    return isinstance(iterator, _BaseDataLoaderIter) and getattr(iterator, "_num_workers", 0) > 0


def next_worker(iterator: Any) -> tuple[Any, int]:
    """Of an iterator that is starting workers: the queue that they answer by, and the next id."""
    return iterator._worker_result_queue, len(iterator._workers)


def sender_without_thread(queue: Any) -> Callable[[Any], None]:
    """As a multiprocessing queue's `put`. Waking its thread costs more than a batch does."""

    def send(message: Any) -> None:
        pickled = pickle.dumps(message)
        queue._sem.acquire()
        with queue._wlock:
            queue._writer.send_bytes(pickled)

    return send


def process_reducers() -> dict[type, Any]:
    """How each type is pickled for another process."""
    return dict(ForkingPickler(io.BytesIO()).dispatch_table)


def batching_of(iterator: Any) -> tuple[Any, int | None, bool] | None:
    """The dataset, `batch_size` and `drop_last` of a `DataLoader`'s iterator."""
    if not isinstance(iterator, _BaseDataLoaderIter) or not hasattr(iterator, "_index_sampler"):
        return None
    batch_size = getattr(iterator._index_sampler, "batch_size", None)
    return iterator._dataset, batch_size, iterator._drop_last


def watch_iterator(
    iterator: Any,
    on_restart: Callable[[], None],
    on_batch: Callable[[], None],
    on_end: Callable[[], None],
) -> None:
    """Have a `DataLoader`'s iterator report. It restarts if its workers are persistent."""
    kind, held = type(iterator), weakref.ref(iterator)  # Its workers stop when it is dropped.

    def reset(loader: Any, first_iter: bool = False, **options: Any) -> None:
        if not first_iter:
            _await_workers(held())  # Or a late one would take the next pass's start for the last's.
            on_restart()
        kind._reset(held(), loader, first_iter, **options)

    def next_data() -> Any:
        try:
            batch = kind._next_data(held())
        except StopIteration:
            on_end()
            raise
        on_batch()
        return batch

    iterator._reset, iterator._next_data = reset, next_data


def _await_workers(iterator: Any) -> None:
    """Take and drop what they were asked for, as a restart would, and ask for no more."""
    iterator._try_put_index = iterator._process_data = lambda *_, **__: None
    try:
        with contextlib.suppress(StopIteration):
            while True:
                type(iterator)._next_data(iterator)
    finally:
        del iterator._try_put_index, iterator._process_data
