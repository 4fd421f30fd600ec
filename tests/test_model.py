"""The store against a plain dict, under random sequences of operations."""

import copy
import shutil
import tempfile

import torch
from hypothesis import settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from support import contents, rows, same

import tqlite

partitions = st.sampled_from(["p", "q"])
key_lists = st.lists(st.sampled_from("abcdef"), min_size=1, max_size=4, unique=True)
names = st.sampled_from("xyz")
tensors = st.builds(
    lambda shape, dtype, start: (
        (torch.arange(torch.Size(shape).numel()) // 50 + start).reshape(shape).to(dtype)
    ),
    st.lists(st.sampled_from([0, 1, 3, 40]), max_size=2),
    st.sampled_from([torch.int64, torch.bfloat16]),
    st.integers(0, 99),
)
plain = st.none() | st.integers() | st.floats() | st.text(max_size=3)
tags = st.dictionaries(names, plain | st.lists(plain, max_size=2), max_size=2)


class StoreAgainstDict(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.mkdtemp()
        self.store = tqlite.open(f"{self.folder}/store")
        self.model, self.saved = {}, None

    def teardown(self):
        assert self.store.verify() == []
        self.store.close()
        shutil.rmtree(self.folder)

    @rule(partition=partitions, keys=key_lists, data=st.data())
    def put(self, partition, keys, data):
        def each(values):
            return st.lists(values, min_size=len(keys), max_size=len(keys))

        fields = data.draw(
            st.dictionaries(names, each(tensors) | each(tensors | plain | st.tuples(plain)))
        )
        new_tags = data.draw(each(tags))
        meta = self.store.kv_batch_put(keys, partition, fields, new_tags)
        samples = [self.model.setdefault(partition, {}).setdefault(key, ({}, {})) for key in keys]
        for at, (tag, values) in enumerate(samples):
            tag.update(new_tags[at])
            values.update({name: column[at] for name, column in fields.items()})
        assert same(meta.tags, [tag for tag, _ in samples])
        assert meta.fields == sorted(set.intersection(*(set(values) for _, values in samples)))

    @rule(partition=partitions, picks=st.lists(st.integers(0, 5), min_size=1, max_size=12))
    def get(self, partition, picks):
        samples = self.model.get(partition, {})
        keys = [list(samples)[pick % len(samples)] for pick in picks if samples]
        if keys and (common := set.intersection(*(set(samples[key][1]) for key in keys))):
            got = {
                name: rows(value)
                for name, value in self.store.kv_batch_get(keys, partition).items()
            }
            assert same(got, {name: [samples[key][1][name] for key in keys] for name in common})

    @rule(partition=partitions, keys=key_lists)
    def clear(self, partition, keys):
        self.store.kv_clear(keys, partition)
        for key in keys:
            self.model.get(partition, {}).pop(key, None)

    @rule(partition=partitions)
    def clear_partition(self, partition):
        self.store.clear_partition(partition)
        self.model.pop(partition, None)

    @rule(partition=partitions, name=names)
    def drop_field(self, partition, name):
        self.store.drop_fields(partition, name)
        for _, values in self.model.get(partition, {}).values():
            values.pop(name, None)

    @rule(
        sync=st.booleans(),
        verify=st.booleans(),
        compression=st.sampled_from([None, False, "zstd"]),
        keep=st.none() | st.booleans(),
    )
    def reopen(self, sync, verify, compression, keep):
        self.store.close()
        self.store = tqlite.open(
            self.store.path, sync=sync, verify=verify, compression=compression, keep_cleared=keep
        )

    @rule(compress=st.booleans(), drop=st.booleans())
    def compact(self, compress, drop):
        self.store.compact(compress=compress, drop_cleared=drop)
        assert self.store.info()["dead_bytes"] == 0

    @rule()
    def save(self):
        self.store.save_checkpoint(f"{self.folder}/checkpoint")
        self.saved = copy.deepcopy(self.model)

    @precondition(lambda self: self.saved is not None)
    @rule()
    def load(self):
        self.store.load_checkpoint(f"{self.folder}/checkpoint")
        self.model = copy.deepcopy(self.saved)

    @invariant()
    def agrees(self):
        assert {p: list(keys) for p, keys in self.store.kv_list().items()} == {
            p: list(keys) for p, keys in self.model.items()
        }
        assert same(
            contents(self.store),
            {(p, k): sample for p, samples in self.model.items() for k, sample in samples.items()},
        )


TestStoreAgainstDict = StoreAgainstDict.TestCase
TestStoreAgainstDict.settings = settings(
    max_examples=60, stateful_step_count=30, deadline=None, derandomize=True, database=None
)
