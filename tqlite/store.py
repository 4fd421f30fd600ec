"""`Store`: the interface that users call. The work is done in the layers below."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tqlite import asynchronous, kv
from tqlite.catalog import queries
from tqlite.catalog.changes import Changes
from tqlite.engine import checkpoints, info, maintenance, verification, waiting
from tqlite.engine.handle import Compression, Handle, Options, compression_setting
from tqlite.engine.staging import Put
from tqlite.errors import FieldNotFoundError, InvalidInputError, TqliteError, listed
from tqlite.meta import KVBatchMeta
from tqlite.values import names
from tqlite.values.where import Where, compile_where

if TYPE_CHECKING:
    from tensordict import TensorDict

    from tqlite.buffers.buffer import Buffer
    from tqlite.data.dataset import Dataset
    from tqlite.data.selection import Snapshot

log = logging.getLogger("tqlite")

StorePath = str | os.PathLike[str]
Keys = str | Iterable[str]
FieldNames = str | Iterable[str | tuple[str, ...]]
PadValue = float | Mapping[Any, float]

_SMALL_PUT = 64  # Rows. An async put of more gets a thread of its own.


def open(
    path: StorePath,
    *,
    readonly: bool = False,
    sync: bool = True,
    compression: Compression = None,
    keep_cleared: bool | None = None,
    allow_pickle: bool = False,
    sign_pickles: bool = False,
    verify: bool = False,
) -> "Store":
    """Open the store in a directory, creating it unless `readonly`.

    `sync=False` gives up power-cut safety until `flush()` or `close()`. `verify=True` checks
    checksums on every read. `sign_pickles=True` lets any object be put, in fields and tags, as a
    pickle that only this user's programs open. `allow_pickle=True` lets any object be put in a
    field, and opens anybody's pickles: use it only with stores that you trust. The store remembers
    `compression` ("zstd", or a mapping by field) and `keep_cleared`: None keeps the setting, and
    False turns it off for new writes.
    """
    options = Options(readonly, sync, allow_pickle, verify, sign_pickles)
    return opened(path, options, compression, keep_cleared, create=True)


def opened(
    path: StorePath,
    options: Options,
    compression: Compression,
    keep_cleared: bool | None,
    *,
    create: bool,
    level: int = logging.INFO,
) -> "Store":
    setting = compression_setting(compression)
    handle = Handle(path, options, create=create)
    try:
        handle.configure(setting, keep_cleared)
        if log.isEnabledFor(level) and (count := handle.read(info.sample_count)):
            log.log(level, "tqlite: %s already holds %d samples", handle.path, count)
    except BaseException:
        handle.close()
        raise
    return Store(handle)


class Store:
    """Samples on disk, by partition and key. Make one with `tqlite.open`.

    It is safe across threads and `fork`, and pickles as its path and options.
    """

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    @property
    def path(self) -> str:
        return self._handle.path

    @property
    def closed(self) -> bool:
        return self._handle.closed

    def __repr__(self) -> str:
        try:
            partitions = self._handle.read(info.partitions)
        except TqliteError as error:
            return f"<tqlite.Store {self.path!r}, {'closed' if self.closed else error}>"
        count = sum(partition["samples"] for partition in partitions.values())
        mode = ", read-only" if self._handle.options.readonly else ""
        return (
            f"<tqlite.Store {self.path!r}{mode}, {count} samples, partitions: "
            f"{listed(list(partitions), 5)}>"
        )

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Flush and let go of the store. Results and datasets stay usable."""
        self._handle.close()

    def flush(self) -> None:
        """Make every put so far survive a power cut, and publish it to other hosts."""
        self._handle.flush()

    def _single(
        self, key: str, partition_id: str, fields: Any, tag: Any, data_parser: kv.Parser
    ) -> Put:
        keys, tags = [names.check_name(key, "key")], None if tag is None else [tag]
        return kv.prepare(self._handle, keys, partition_id, fields, tags, data_parser, single=True)

    def kv_put(
        self,
        key: str,
        partition_id: str,
        fields: "Mapping[str, Any] | TensorDict | None" = None,
        tag: Mapping[str, Any] | None = None,
        data_parser: kv.Parser = None,
    ) -> KVBatchMeta:
        """Put one sample: add or replace the named fields, and merge the tag.

        >>> store.kv_put("a", "train", {"ids": torch.arange(3), "text": "hi"}, tag={"step": 1})
        """
        put = self._single(key, partition_id, fields, tag, data_parser)
        return kv.meta_of(self._handle, partition_id, self._handle.put(put))

    async def async_kv_put(
        self,
        key: str,
        partition_id: str,
        fields: "Mapping[str, Any] | TensorDict | None" = None,
        tag: Mapping[str, Any] | None = None,
        data_parser: kv.Parser = None,
    ) -> KVBatchMeta:
        """As `kv_put`, without blocking the event loop. Concurrent puts share their syncs."""
        prepare = functools.partial(self._single, key, partition_id, fields, tag, data_parser)
        return kv.meta_of(
            self._handle,
            partition_id,
            await asynchronous.put(self._handle, prepare, small=not data_parser),
        )

    def kv_batch_put(
        self,
        keys: Keys,
        partition_id: str,
        fields: "Mapping[str, Any] | TensorDict | None" = None,
        tags: Sequence[Mapping[str, Any]] | None = None,
        data_parser: kv.Parser = None,
    ) -> KVBatchMeta:
        """Put a batch, atomically. Each field is a column with one row a key.

        >>> store.kv_batch_put(["a", "b"], "train", {"reward": torch.tensor([0.5, 1.0])})
        """
        put = kv.prepare(self._handle, keys, partition_id, fields, tags, data_parser)
        return kv.meta_of(self._handle, partition_id, self._handle.put(put))

    async def async_kv_batch_put(
        self,
        keys: Keys,
        partition_id: str,
        fields: "Mapping[str, Any] | TensorDict | None" = None,
        tags: Sequence[Mapping[str, Any]] | None = None,
        data_parser: kv.Parser = None,
    ) -> KVBatchMeta:
        """As `kv_batch_put`, without blocking the event loop. Concurrent puts share their syncs."""
        prepare = functools.partial(
            kv.prepare, self._handle, keys, partition_id, fields, tags, data_parser
        )
        small = not data_parser and isinstance(keys, list) and len(keys) <= _SMALL_PUT
        return kv.meta_of(
            self._handle, partition_id, await asynchronous.put(self._handle, prepare, small=small)
        )

    def kv_batch_get(
        self,
        keys: Keys,
        partition_id: str,
        select_fields: FieldNames | None = None,
        *,
        layout: str | None = None,
        pad_value: PadValue = 0,
    ) -> "TensorDict":
        """Copy out the fields that all these keys have, with rows in the order asked.

        `layout` is "jagged" (nested tensors), "dense" (stacked) or "padded" (with `pad_value`).
        By default tensors are jagged, and lists of numbers and NumPy arrays stay as they were put;
        with a `layout`, those become tensors too.
        """
        return kv.get(self._handle, keys, partition_id, select_fields, layout, pad_value)

    def kv_batch_get_by_meta(
        self,
        meta: KVBatchMeta,
        select_fields: FieldNames | None = None,
        *,
        layout: str | None = None,
        pad_value: PadValue = 0,
    ) -> "TensorDict":
        """As `kv_batch_get`, for the keys and fields of a meta."""
        if not isinstance(meta, KVBatchMeta) or meta.partition_id is None:
            raise InvalidInputError("meta must be a KVBatchMeta with a partition_id")
        fields: Any = meta.fields
        if select_fields is not None:
            fields = names.field_paths(select_fields)
            if outside := [
                names.shown(path) for path in fields if path[0] not in (meta.fields or ())
            ]:
                raise FieldNotFoundError(
                    f"select_fields {listed(outside)} were not found in the meta, whose fields are "
                    f"{listed(meta.fields or (), 30)}"
                )
        return self.kv_batch_get(
            meta.keys, meta.partition_id, fields, layout=layout, pad_value=pad_value
        )

    def kv_list(
        self, partition_id: str | None = None, *, where: Where = None
    ) -> dict[str, dict[str, Any]]:
        """`{partition: {key: tag}}`, as of one moment, with keys in first-put order."""
        return kv.listing(self._handle, partition_id, compile_where(where))

    def kv_clear(self, keys: Keys, partition_id: str) -> None:
        """Remove samples. Unknown and repeated keys are fine."""
        distinct = list(dict.fromkeys(names.check_keys(keys)))
        self._handle.clear(names.check_name(partition_id, "partition"), queries.by_keys, distinct)

    async_kv_batch_get = asynchronous.twin(kv_batch_get)
    async_kv_batch_get_by_meta = asynchronous.twin(kv_batch_get_by_meta)
    async_kv_list = asynchronous.twin(kv_list)
    async_kv_clear = asynchronous.twin(kv_clear)

    def clear_partition(self, partition_id: str) -> None:
        """Remove a partition with its samples, and what tasks have consumed of it."""
        self._handle.clear_partition(names.check_name(partition_id, "partition"))

    def drop_fields(self, partition_id: str, fields: Keys) -> None:
        """Remove fields from every sample of a partition that has them."""
        partition = names.check_name(partition_id, "partition")
        dropped = frozenset(names.check_names(fields, "field name"))

        def change(changes: Changes) -> None:
            if found := queries.partition(changes.db, partition):
                changes.drop_fields(found.id, dropped)

        self._handle.write(change, durable=True, freeing=True)

    def wait(
        self,
        partition_id: str,
        *,
        fields: FieldNames | None = None,
        where: Where = None,
        count: int = 1,
        timeout: float | None = None,
    ) -> list[str]:
        """Block until at least `count` samples have `fields` and match, and return all their keys.

        Raises `TimeoutError` after `timeout` seconds.
        """
        partition, test = names.check_name(partition_id, "partition"), compile_where(where)
        paths = [] if fields is None else names.field_paths(fields)
        look = functools.partial(kv.ready_keys, self._handle, partition, paths, test, count)
        return waiting.until(
            self._handle, look, timeout, f"{count} samples in partition {partition!r}"
        )

    def info(self) -> dict[str, Any]:
        """Counts, sizes, settings, views, buffers and the writer, as JSON values."""
        return info.info(self._handle)

    def verify(
        self, *, progress: verification.Progress | None = None
    ) -> list[verification.Problem]:
        """Check the catalog and every value's checksum. The list is empty when all is sound."""
        return list(verification.verify(self._handle.core, progress))

    def compact(
        self,
        *,
        compress: bool = False,
        drop_cleared: Where | bool = False,
        max_cleared_bytes: int | None = None,
        progress: verification.Progress | None = None,
    ) -> int:
        """Free all dead space now, and return how many bytes that was. Safe beside other processes.

        `compress` rewrites all values with zstd. Samples kept by `keep_cleared` stay, apart from
        those that `drop_cleared` (a filter, or True) matches and the oldest beyond
        `max_cleared_bytes`.
        """
        if max_cleared_bytes is not None and max_cleared_bytes < 0:
            raise InvalidInputError(
                f"max_cleared_bytes must not be negative, not {max_cleared_bytes}"
            )
        before = self._handle.read(queries.segment_totals)[1]
        if drop_cleared is not False and drop_cleared is not None:
            test = None if drop_cleared is True else compile_where(drop_cleared)
            maintenance.drop_cleared(self._handle, None, test)
        if max_cleared_bytes is not None:
            maintenance.trim_cleared(self._handle, None, max_cleared_bytes)
        maintenance.compact(self._handle, compress=compress, progress=progress)
        return max(0, before - self._handle.read(queries.segment_totals)[1])

    def save_checkpoint(
        self, checkpoint_dir: StorePath, metadata: Mapping[str, Any] | None = None
    ) -> None:
        """Save the state as of one moment, as a store of its own. An older checkpoint there
        is"""
        checkpoints.save(self._handle, checkpoint_dir, metadata)

    def load_checkpoint(self, checkpoint_dir: StorePath) -> dict[str, Any]:
        """Replace the state by a checkpoint's, for every process, and return its metadata."""
        return checkpoints.load(self._handle, checkpoint_dir)

    def take_over(self) -> None:
        """Become the writer of a shared disk, on your word that its last writer is dead."""
        self._handle.take_over()

    def from_schema(
        self,
        partition_id: str,
        schema: Mapping[Any, Any] | None = None,
        *,
        batch_size: int | Sequence[int],
    ) -> "Buffer":
        """Allocate a zero-filled buffer on disk, whose rows `commit` turns into samples.

        `schema` maps each name to (element shape, dtype). Without one, the first write of a field
        allocates it.
        """
        from tqlite.buffers.buffer import Buffer

        return Buffer.allocate(self._handle, partition_id, schema, batch_size)

    def buffer(self, partition_id: str) -> "Buffer":
        """Reopen a buffer, from any process."""
        from tqlite.buffers.buffer import Buffer

        return Buffer.open(self._handle, names.check_name(partition_id, "partition"))

    def add_view(
        self, name: str, partition: str, *, fields: Any = None, tags: Keys = (), where: Where = None
    ) -> None:
        """Store a choice of fields, tags and samples under a name, for `dataset(view=name)`."""
        from tqlite.data.views import View

        View.checked(partition, fields, tags, where).save(self._handle, name)

    def remove_view(self, name: str) -> None:
        name = names.check_name(name, "view name")
        self._handle.write(lambda changes: changes.set_note("view", name, None))

    def dataset(
        self,
        partition: str | None = None,
        *,
        view: str | None = None,
        fields: Any = None,
        tags: Keys = (),
        keys: Keys | None = None,
        where: Where = None,
        missing: str = "error",
        cleared: bool = False,
        batch_size: int | None = None,
        max_tokens: int | None = None,
        layout: str = "auto",
        pad_value: PadValue = 0,
        with_keys: bool = False,
        with_lengths: bool = False,
        transform: Callable[[Any], Any] | None = None,
        shuffle: bool = False,
        seed: int = 0,
        tail: str = "even",
        rank: int | None = None,
        world_size: int | None = None,
        snapshot: "Snapshot | None" = None,
    ) -> "Dataset":
        """A sharded `IterableDataset` over a snapshot of a partition. See docs/training.md."""
        from tqlite.data import dataset, order, ranks, selection, shares, sources, views

        own_ranks = ranks.Ranks(rank, world_size)
        meeting = shares.meeting_for_new_dataset(own_ranks)
        with meeting.sharing_failure() if meeting else contextlib.nullcontext():
            query = views.Query.checked(
                self._handle, partition, view, fields, tags, keys, where, missing, cleared
            )
            style = sources.Style(layout, pad_value, with_keys, with_lengths, bool(max_tokens))
            sharding = order.Sharding(own_ranks.world_size, batch_size, max_tokens, tail)
            shuffling = order.Shuffle(bool(shuffle), seed)
            wanted = None if snapshot is None else selection.Snapshot(*snapshot)
            batcher = shares.agreed_batcher(self._handle, query, style, wanted, meeting)
            share = shares.Share(batcher, sharding, shuffling, own_ranks, meeting)
            return dataset.Dataset(share, transform)
