"""Each use of private parts gives what the public route gives."""

import functools
import pickle

import pytest
import torch
from support import in_child, rows, same
from tensordict import NonTensorData, NonTensorStack, TensorDict
from torch.utils.data import DataLoader

from tqlite.tensors import private


@pytest.mark.parametrize("dimension", [0, 1])
def test_jagged(dimension):
    values, offsets = torch.rand(5, 5), torch.tensor([0, 1, 5])
    fast = private.jagged(values, offsets, dimension, 1, 4)
    public = torch.nested.nested_tensor_from_jagged(
        values, offsets, jagged_dim=dimension + 1, min_seqlen=1, max_seqlen=4
    )
    assert (type(fast), fast.shape, fast.stride(), fast.dtype, fast.layout) == (
        type(public),
        public.shape,
        public.stride(),
        public.dtype,
        public.layout,
    )
    assert vars(fast).keys() >= {name for name in vars(public) if "dynamo" not in name}
    for made in (
        fast,
        pickle.loads(pickle.dumps(fast)),
        private.jagged_mapped(fast, torch.clone),
        (fast + public) / 2,
    ):
        assert same(rows(made), rows(public))
        assert same(made.to_padded_tensor(0), public.to_padded_tensor(0))
    assert private.jagged_parts(public)[1:] == ([0, 1], [1, 4], dimension)
    assert same(
        [rows(part)[0] for part in private.jagged_cut(public, [slice(0, 1), slice(1, 2)])],
        rows(public),
    )


def test_gradients_flow_through_a_jagged_result():
    layer = torch.nn.Linear(2, 1)
    layer(
        private.jagged(torch.ones(5, 2), torch.tensor([0, 1, 5]), 0, 1, 4)
    ).values().sum().backward()
    assert layer.weight.grad.tolist() == [[5, 5]]


def test_tensordict():
    fast = private.tensordict({"a": torch.ones(2), "n": {"b": torch.ones(2, 3)}}, torch.Size([2]))
    public = TensorDict({"a": torch.ones(2), "n": {"b": torch.ones(2, 3)}}, [2])
    assert repr(fast) == repr(public)
    assert (fast[1] == public[1]).all()


def test_object_stack():
    values = ["a", [1, 2], {"k": None}, (3,)]
    fast, public = (
        private.object_stack(values),
        NonTensorStack(*(NonTensorData(data=value) for value in values)),
    )
    assert (repr(fast), fast.tolist()) == (repr(public), public.tolist())
    assert vars(fast).keys() == vars(public).keys()
    assert vars(fast.tensordicts[0]).keys() == vars(public.tensordicts[0]).keys()
    assert pickle.loads(pickle.dumps(fast))[1:].clone().tolist() == values[1:]
    fast[0] = NonTensorData(data="changed")
    assert fast.tolist() == ["changed", *values[1:]]


def test_jagged_shapes_and_tensors_are_those_of_the_public_methods():
    nested = torch.nested.nested_tensor([torch.ones(n, 2) for n in (1, 3)], layout=torch.jagged)
    for variant in (nested, nested.transpose(1, 2)):
        assert private.jagged_shapes(variant) == [row.shape for row in variant.unbind()]
    values, offsets = private.jagged_tensors(nested)
    assert (values.data_ptr(), offsets.tolist()) == (nested.values().data_ptr(), [0, 1, 4])


def test_a_watched_iterator_reports_its_batches_ends_and_restarts():
    events = []
    loader = DataLoader(range(3), 2, num_workers=1, persistent_workers=True)
    iterator = iter(loader)
    assert private.has_workers(iterator)
    assert private.batching_of(iterator) == (loader.dataset, loader.batch_size, loader.drop_last)
    reporters = (functools.partial(events.append, name) for name in ("restart", "batch", "end"))
    private.watch_iterator(iterator, *reporters)
    assert [batch.tolist() for batch in loader] == [[0, 1], [2]]
    assert events == ["restart", "batch", "batch", "end"]


def test_entries_and_jagged_values_are_those_of_the_public_methods():
    nested = torch.nested.nested_tensor([torch.ones(1), torch.zeros(3)], layout=torch.jagged)
    assert private.jagged_values(nested).tolist() == nested.values().tolist()
    batch = TensorDict({"a": torch.ones(2)}, [2])
    assert dict(private.entries(batch)) == dict(batch.items())


def test_held_tensors_behave_as_those_of_a_memory_mapped_tensordict(tmp_path):
    public = TensorDict({"a": torch.ones(2), "n": {"b": torch.ones(2, 3)}}, [2]).memmap_(tmp_path)
    fast = TensorDict(batch_size=[2], device="cpu")
    private.hold_mapped(fast, {("a",): public["a"], ("n", "b"): public["n", "b"]})
    for made, expected in ((fast, public), (fast["n"], public["n"])):
        assert set(made.keys(True, True)) == set(expected.keys(True, True))
        assert (made.is_memmap(), made.is_locked) == (expected.is_memmap(), expected.is_locked)
    fast[1] = public[0] * 5
    assert public["n", "b"].tolist() == [[1] * 3, [5] * 3]


def test_the_group_store_is_the_one_that_the_group_was_given(tmp_path):
    def meet():
        given = torch.distributed.FileStore(str(tmp_path / "meeting"), 1)
        torch.distributed.init_process_group("gloo", store=given, rank=0, world_size=1)
        before = given.num_keys()
        private.group_store().set("word", "hello")
        return given.num_keys() - before, private.group_store().get("word")

    assert in_child(meet) == (1, b"hello")
