"""Other libraries' private names: they give what the public route does, and we outlive them."""

import ast
import functools
import inspect
import io
import pickle
import re
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from PIL import Image
from support import ROOT, in_child, jagged, numbered, rows, same
from tensordict import NonTensorData, NonTensorStack, TensorDict
from torch.utils.data import DataLoader, IterableDataset

import tqlite
from tqlite.errors import UnsupportedVersionError
from tqlite.private import files, frameworks, loaders, nested, python, tensordicts

RAGGED = [torch.ones(3, 1 + n) * n for n in range(4)]
KEYS = list("abcd")
FORKED = {"num_workers": 2, "multiprocessing_context": "fork"}


def test_every_self_test_passes_with_the_installed_releases():
    tests = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (loaders, nested, python, tensordicts)
        for name in re.findall(r"@self_test\ndef (\w+)", inspect.getsource(module))
    }
    if not tensordicts._STACKS_SLOWLY:
        del tests["tqlite.private.tensordicts._can_stack_unchecked"]
    assert len(tests) >= 9
    assert [name for name, test in tests.items() if not test()] == []


def test_no_other_package_uses_a_private_name_of_a_library():
    trees = {file: ast.parse(file.read_text()) for file in (ROOT / "tqlite").rglob("*.py")}
    trees = {file: tree for file, tree in trees.items() if file.parent.name != "private"}
    nodes = [node for tree in trees.values() for node in ast.walk(tree)]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    ours = {node.attr for node in attributes if ast.unparse(node.value) == "self"}
    ours |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    ours |= {node.id for node in nodes if isinstance(node, ast.Name)}
    documented = {"_asdict", "_fields", "_make", "_replace", "_getframe", "_indices", "_values"}
    used = {node.attr for node in attributes if re.fullmatch(r"_[a-z]\w*", node.attr)}
    assert used - ours - documented == set()
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    assert [module for module in modules if re.search(r"(^|\.)_[a-z]", module or "")] == []


@pytest.mark.parametrize("dimension", [0, 1])
def test_a_jagged_tensor_is_as_torch_makes_it(dimension):
    values, offsets = torch.rand(5, 5), torch.tensor([0, 1, 5])
    ours = nested.jagged(values, offsets, dimension, 1, 4)
    own = torch.nested.nested_tensor_from_jagged(
        values, offsets, jagged_dim=dimension + 1, min_seqlen=1, max_seqlen=4
    )
    assert (type(ours), ours.shape, ours.stride()) == (type(own), own.shape, own.stride())
    assert vars(ours).keys() >= {name for name in vars(own) if "dynamo" not in name}
    for made in (ours, pickle.loads(pickle.dumps(ours)), (ours + own) / 2):
        assert same(rows(made), rows(own))
        assert same(made.to_padded_tensor(0), own.to_padded_tensor(0))


def test_gradients_flow_through_a_jagged_result():
    layer = torch.nn.Linear(2, 1)
    result = nested.jagged(torch.ones(5, 2), torch.tensor([0, 1, 5]), 0, 1, 4)
    layer(result).values().sum().backward()
    assert layer.weight.grad.tolist() == [[5, 5]]


@pytest.mark.parametrize("source", ["dataset", "workers", "get"])
def test_jagged_batches_are_compiled_once_as_torchs_own_are(store, source):
    lengths = [5, 9, 7, 7, 3, 40, 9, 5, 2, 6]  # Some batches have equal extremes, or another's.
    keys = list(map(str, range(len(lengths))))
    columns = {"x": [torch.ones(n, 4) for n in lengths], "y": [torch.ones(n + 2) for n in lengths]}
    store.kv_batch_put(keys, "p", columns)
    batches = {
        "dataset": store.dataset("p", batch_size=2),
        "workers": DataLoader(store.dataset("p"), 2, num_workers=1),
        "get": (store.kv_batch_get(keys[at : at + 2], "p") for at in range(0, len(keys), 2)),
    }
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    step = torch.compile(lambda x, y: (x * 2).values().sum() + y.values().sum(), backend=backend)
    totals = [step(batch["x"], batch["y"]).item() for batch in list(batches[source])]
    assert (len(graphs), sum(totals)) == (1, 9 * sum(lengths) + 2 * len(lengths))


def test_a_stack_of_objects_is_as_tensordict_makes_it():
    values = ["a", [1, 2], {"k": None}, (3,)]
    ours = tensordicts.object_stack(values)
    own = NonTensorStack(*(NonTensorData(data=value) for value in values))
    assert (repr(ours), ours.tolist()) == (repr(own), own.tolist())
    assert pickle.loads(pickle.dumps(ours))[1:].clone().tolist() == values[1:]
    ours[0] = NonTensorData(data="changed")
    assert ours.tolist() == ["changed", *values[1:]]
    assert tensordicts.object_stack([TensorDict(a=1), 2]).tolist()[0]["a"] == 1


def test_a_watched_iterator_reports_its_batches_ends_and_restarts():
    events = []
    loader = DataLoader(range(3), 2, num_workers=1, persistent_workers=True)
    iterator = iter(loader)
    assert loaders.watchable([loader, iterator]) is iterator
    assert loaders.batching_of([iterator]) == loaders.batching_of([loader]) == (range(3), 2, False)
    reporters = (functools.partial(events.append, name) for name in ("restart", "batch", "end"))
    loaders.watch(iterator, *reporters)
    assert [batch.tolist() for batch in loader] == [[0, 1], [2]]
    assert events == ["restart", "batch", "batch", "end"]


def test_self_tests_leave_the_programs_random_numbers_alone():
    def draw():
        torch.manual_seed(0)
        for test in (loaders._iterator_class, loaders._can_change_fetcher, nested.jagged_class):
            test.cache_clear()
            with torch.device("meta"), torch.inference_mode():
                assert test()
        return torch.rand(1).item()

    assert in_child(draw) == torch.rand(1, generator=torch.Generator().manual_seed(0)).item()


# What happens when a library renames each of them.


def after_renaming(module, name, work):
    """Its result in a child where our module asks for another name than the library has."""

    def run():
        source, count = re.subn(rf"\b{name}\b", f"{name}_gone", inspect.getsource(module))
        assert count
        exec(compile(source, module.__file__, "exec"), vars(module))
        try:
            return work()
        except UnsupportedVersionError as error:
            return str(error)

    return in_child(run)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        *[(nested, name) for name in ("_internal", "_ragged_idx", "_metadata_cache", "_values")],
        (nested, "_dynamo_propagated_dynamic_indices"),
        *[(tensordicts, name) for name in ("_new_unsafe", "_non_tensordict", "_batch_size")],
    ],
    ids=lambda each: getattr(each, "__name__", each),
)
def test_values_take_the_public_route(store, module, name):
    def work():
        store.kv_batch_put(KEYS, "p", {"x": jagged(RAGGED), "deep": {"text": KEYS}})
        got = store.kv_batch_get(KEYS, "p")
        [batch] = tqlite.Loader(DataLoader(store.dataset("p", batch_size=4), None, **FORKED))
        assert same(rows(got["x"]), RAGGED) and same(rows(batch["x"]), RAGGED)
        assert got["x"].to_padded_tensor(0).shape == (4, 3, 4)
        return got.get(("deep", "text")).tolist(), got["deep"].batch_size

    assert after_renaming(module, name, work) == (KEYS, (4,))


def test_a_buffers_tensordict_is_only_locked(store):
    def work():
        buffer = store.from_schema("sim", batch_size=[2])
        buffer.tensordict[1] = {"inner": {"x": 5}}
        return buffer["inner", "x"].tolist(), buffer.tensordict.is_locked

    assert after_renaming(tensordicts, "_is_memmap", work) == ([0, 5], True)


@pytest.mark.parametrize(
    "name", ["_utils", "fetch", "auto_collation", "default_collate_fn_map", "collate_tensor_fn"]
)
def test_collation_takes_the_public_route(store, name):
    def work():
        read = [DataLoader(store.dataset("p"), 4, **options) for options in ({}, FORKED)]
        return [[batch["n"].tolist() for batch in loader] for loader in read]

    numbered(store, 6)
    assert after_renaming(loaders, name, work) == [[[0, 1, 2, 3], [4, 5]]] * 2


ITERATORS = ["_BaseDataLoaderIter", "_index_sampler", "_dataset", "_drop_last", "_num_workers"]
METHODS = ["_MultiProcessingDataLoaderIter", "_reset", "_next_data", "_try_put_index"]


@pytest.mark.parametrize("name", [*ITERATORS, *METHODS, "_process_data"])
def test_workers_that_cannot_be_watched_need_set_epoch(store, name, capfd):
    def epochs(**options):
        dataset = store.dataset("p", shuffle=True, batch_size=4)
        loader = DataLoader(dataset, None, **options)
        for epoch in range(2):
            dataset.set_epoch(epoch)
            yield [n for batch in loader for n in batch["n"].tolist()]

    def work():
        with pytest.raises(UnsupportedVersionError, match="call set_epoch"):
            list(DataLoader(store.dataset("p", shuffle=True), 4, **FORKED))
        with pytest.raises(RuntimeError, match="worker"):  # torch prints why, and ends them.
            list(epochs(persistent_workers=True, **FORKED))
        return list(epochs(**FORKED))

    numbered(store, 20)
    assert after_renaming(loaders, name, work) == list(epochs())
    assert "leave persistent_workers out" in capfd.readouterr().err


class Wrapped(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        yield from self.dataset


def test_a_wrapped_dataset_that_cannot_see_its_loaders_batch_size_raises(store):
    numbered(store, 6)
    loader = DataLoader(Wrapped(store.dataset("p")), 4)
    assert "give the dataset itself" in after_renaming(loaders, "_drop_last", lambda: list(loader))


@pytest.mark.parametrize("framework", frameworks._LOOKED_FOR)
def test_a_framework_that_would_go_unseen_needs_settings(store, framework):
    def work():
        frameworks._is_as_known.cache_clear()
        for module in frameworks._LOOKED_FOR[framework]:
            sys.modules[module] = None  # Importing it now fails.
        sys.modules[framework] = types.ModuleType(framework)
        with pytest.raises(UnsupportedVersionError, match=framework.partition(".")[0]):
            list(store.dataset("p"))
        return len(list(store.dataset("p", rank=0, world_size=1)))

    numbered(store, 6)
    assert in_child(work) == 6


def test_ranks_that_cannot_meet_are_told_what_to_pass(store, tmp_path):
    def work():
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), **one)
        torch.distributed.get_world_size = lambda: 2
        return store.dataset("p")

    one = {"rank": 0, "world_size": 1}
    numbered(store, 6)
    assert "rank and world_size" in after_renaming(frameworks, "_get_default_store", work)


@pytest.mark.parametrize(
    ("name", "remedy"),
    [("_config", "tqlite.open"), ("code", "subprocess"), ("_invoke_excepthook", "Store.claim")],
)
def test_what_cannot_do_without_pythons_names_raises(path, name, remedy):
    def work():
        tqlite.init(path=path)
        tqlite.kv_put("a", "p", {"x": 1})
        with ThreadPoolExecutor(1) as thread:
            thread.submit(tqlite.get_client().get_meta, ["x"], 1, "p", task_name="t").result()

    assert remedy in after_renaming(python, name, work)


def test_an_animation_whose_file_is_not_found_is_refused(store):
    def work():
        frames, file = [Image.new("RGB", (2, 2), color) for color in ("red", "blue")], io.BytesIO()
        frames[0].save(file, "GIF", save_all=True, append_images=frames[1:])
        image = Image.open(file)
        image.load()
        try:
            return store.kv_put("a", "p", {"x": image}).keys
        except TypeError as error:
            return str(error)

    assert work() == ["a"]
    assert "2 frames" in after_renaming(files, "_fp", work)


def test_a_saved_dataset_whose_shards_are_not_listed_is_refused(store, tmp_path):
    (folder := tmp_path / "saved").mkdir()
    for name in ("state.json", "dataset_info.json"):
        (folder / name).write_text("{}")
    with pytest.raises(UnsupportedVersionError, match="load_from_disk"):
        store.import_from(folder, "p")
