"""What a `Loader` asks of an accelerator, and from which thread. test_gpu.py has a real one."""

import contextlib
import threading
import time
import types

import pytest
import torch
from support import jagged, rows, same

import tqlite
from tqlite import Loader
from tqlite.data import containers, devices

DEVICE = torch.device("meta", 1)


class Accelerator:
    """Stands in for `torch.accelerator`. It has two "meta" devices, and the second is current."""

    def __init__(self, monkeypatch):
        self.calls, self.streams, self.pinned = [], [], []
        self._current = threading.local()
        self._trainers = self._stream(DEVICE)
        empty = torch.empty

        def empty_pinned(*shape, pin_memory=False, **options):
            tensor = empty(*shape, **options)
            if pin_memory:
                self._note("allocate")
                self.pinned.append(tensor.untyped_storage())
            return tensor

        for name, function in {
            "current_accelerator": lambda: torch.device("meta"),
            "is_available": lambda: True,
            "device_count": lambda: 2,
            "current_device_index": lambda: 1,
            "device_index": lambda _: contextlib.nullcontext(),
            "current_stream": lambda _=None: getattr(self._current, "stream", self._trainers),
            "set_stream": lambda stream: setattr(self._current, "stream", stream),
        }.items():
            monkeypatch.setattr(torch.accelerator, name, function)
        started = types.SimpleNamespace(is_initialized=lambda: True)
        monkeypatch.setattr(torch, "get_device_module", lambda _: started)
        monkeypatch.setattr(torch, "Stream", self._stream)
        monkeypatch.setattr(torch, "empty", empty_pinned)

    def _note(self, call):
        self.calls.append((call, threading.current_thread()))

    def _stream(self, device):
        stream = types.SimpleNamespace(device=device, wait_stream=lambda _: self._note("wait"))
        self.streams.append(stream)
        return stream

    def is_pinned(self, tensor):
        return any(each.data_ptr() == tensor.untyped_storage().data_ptr() for each in self.pinned)


@pytest.fixture
def accelerator(monkeypatch):
    yield Accelerator(monkeypatch)
    devices._side_stream.cache_clear()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_only_the_consumers_thread_allocates_or_waits(accelerator, mode):
    def batch(n):  # They grow, so some outgrow their buffers.
        x = torch.rand(2 + n * n, 6)
        return [x[:1].expand(5, 6), x.T, x[:, ::2], x[0, 0], x.bfloat16(), x > 0.5]

    batches = list(map(batch, range(12)))
    with mode():
        got = list(Loader(batches, pin_memory=True))
    assert same(got, batches)
    assert all(accelerator.is_pinned(tensor) for each in got for tensor in each)
    assert got[-1][1].stride() == batches[-1][1].stride()
    main = threading.main_thread()
    assert set(accelerator.calls) == {("allocate", main), ("wait", main)}


def test_a_source_may_change_its_tensor_once_it_has_yielded_it(accelerator):
    def source():
        state = torch.zeros(3)
        for _ in range(9):
            yield state.add_(1)

    loader = Loader(source(), pin_memory=True, prefetch=4)
    assert [batch[0].item() for batch in loader] == list(range(1, 10))


def test_a_copy_to_the_accelerator_starts_a_step_early_on_the_side_stream(accelerator, monkeypatch):
    def to(tensor, device, dtype, non_blocking):
        side = torch.accelerator.current_stream()
        copies.append((device, non_blocking, accelerator.is_pinned(tensor), side))
        return tensor

    copies, early = [], []
    monkeypatch.setattr(torch.Tensor, "to", to)
    for taken, batch in enumerate(Loader(torch.ones(6, 2), device="meta"), 1):
        assert batch.tolist() == [1, 1]
        early.append(len(copies) - taken)
        time.sleep(0.05)
    assert copies == [(DEVICE, True, True, devices._side_stream(DEVICE))] * 6
    assert max(early) == 1


def test_jagged_fields_are_pinned_with_the_offsets_that_they_share(accelerator, store):
    ragged = [torch.ones(n) for n in (1, 2, 3)]
    store.kv_batch_put(list("abc"), "p", {"x": ragged, "y": jagged(ragged)})
    [batch] = Loader(store.dataset("p", batch_size=3), pin_memory=True)
    assert accelerator.is_pinned(batch["x"].values()) and accelerator.is_pinned(
        batch["y"].offsets()
    )
    assert same(rows(batch["x"] * batch["y"]), ragged)


def test_every_epochs_transform_runs_on_one_side_stream_of_the_trainers_device(accelerator, store):
    store.kv_put("a", "p", {"x": 1})
    dataset = store.dataset("p", transform=lambda _: torch.accelerator.current_stream())
    streams = [stream for _ in range(3) for stream in Loader(dataset)]
    assert len(accelerator.streams) == 2  # With the trainer's.
    assert all(stream is streams[0] for stream in streams)
    assert streams[0].device == DEVICE
    assert streams[0] is not torch.accelerator.current_stream()


def test_memory_that_a_transform_made_is_kept_for_the_consumer_in_any_container():
    x = torch.rand(2, 3)
    own = types.SimpleNamespace(inner=[x.to_sparse(), x.to_sparse_csr()], ragged=jagged([x, x]))
    own.itself = own
    found = list(containers.all_tensors({"own": own, "text": ["a"]}))
    assert [tensor.layout for tensor in found] == [torch.strided] * 7


def test_doubles_reach_mps_as_floats(monkeypatch):
    def to(tensor, device, dtype, **_):
        return device.type, dtype or tensor.dtype

    monkeypatch.setattr("tqlite.data.loader.check_device", lambda _: None)
    batch = [torch.ones(1, dtype=dtype) for dtype in (torch.float64, torch.int64)]
    monkeypatch.setattr(torch.Tensor, "to", to)
    assert list(Loader([batch], device="mps")) == [[("mps", torch.float32), ("mps", torch.int64)]]


@pytest.mark.parametrize("device", ["xpu", "mps", "cuda:99", "gpu", 99, 1.5])
def test_a_missing_device_is_refused_when_the_loader_is_made(device):
    if str(torch.accelerator.current_accelerator(check_available=True)) == device:
        pytest.skip("it is there")
    with pytest.raises(tqlite.InvalidInputError, match="cannot be used"):
        Loader([], device=device)
