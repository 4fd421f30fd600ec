"""`Store`: the interface that users call. The work is done in the layers below."""

import builtins
import contextlib
import functools
import logging
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, get_args

from tqlite import asynchronous, listing
from tqlite.catalog import reads
from tqlite.disk import files
from tqlite.engine import checkpoints, clearing, directory, info, spelling, verification, waiting
from tqlite.engine.compaction import Progress
from tqlite.engine.engine import Compression, Handle, Options, compression_setting
from tqlite.engine.info import PartitionInfo, StoreInfo
from tqlite.engine.put import Put
from tqlite.errors import FieldNotFoundError, InvalidInputError, TqliteError, UsageError, listed
from tqlite.formats import stores, transport
from tqlite.formats.transport import Format, SourceFormat
from tqlite.meta import KVBatchMeta, of_batch
from tqlite.queues import claim, consumers, endings, status
from tqlite.queues.claim import Claim
from tqlite.queues.status import TaskStatus
from tqlite.scans import following, notebook, scan, stats
from tqlite.scans.ordering import Order
from tqlite.scans.scan import Scan
from tqlite.scans.stats import GroupStats
from tqlite.tensors import tagging
from tqlite.values.dtypes import name_of
from tqlite.values.expressions import Where, compile_where
from tqlite.values.names import (
    check_choice,
    check_count,
    check_keys,
    check_name,
    check_names,
    field_paths,
    shown,
)
from tqlite.values.sample import Sample

if TYPE_CHECKING:
    import torch
    from tensordict import TensorDict

    from tqlite.buffers.buffer import Buffer
    from tqlite.data.dataset import Dataset
    from tqlite.data.selection import Snapshot

log = logging.getLogger("tqlite")

StorePath = str | os.PathLike[str]
Keys = str | Iterable[str]
FieldName = str | tuple[str, ...]
FieldNames = str | Iterable[FieldName]
# As `FieldNames`, or by the name to deliver: a stored field, or one with an index of its rows.
DatasetFields = FieldNames | Mapping[str, FieldName | tuple[FieldName, object]]
Layout = Literal["jagged", "dense", "padded"]
Missing = Literal["error", "skip"]
PadValue = float | Mapping[str, float] | Mapping[FieldName, float]
Parser = Callable[[dict[str, Any]], Mapping[str, Any]] | None

_SMALL_PUT = 64  # Rows. An async put of more gets a thread of its own.


def open(
    path: StorePath,
    *,
    readonly: bool = False,
    create: bool = True,
    sync: bool = True,
    compression: Compression = None,
    keep_cleared: bool | None = None,
    allow_pickle: bool = False,
    sign_pickles: bool = False,
    verify: bool = False,
) -> "Store":
    """Open the store in a directory. It is created if need be, unless `readonly` or not `create`.

    `sync=False` gives up power-cut safety until `flush()` or `close()`. Every read is checked;
    `verify=True` also reads without mappings, so that a failing disk is an error and never a bus
    error. `sign_pickles=True` lets any object be put, in fields and tags, as a pickle that only
    this user's programs open. `allow_pickle=True` lets any object be put in a field, and opens
    anybody's pickles: use it only with stores that you trust. The store remembers `compression`
    ("zstd", or a mapping by field) and `keep_cleared`: None keeps the setting, and False turns it
    off for new writes.
    """
    options = Options(readonly, sync, allow_pickle, verify, sign_pickles)
    return opened(path, options, compression, keep_cleared, create=create)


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


@contextlib.contextmanager
def creating(path: StorePath) -> Iterator["Store"]:
    """As `with open(path)`, but a store that this made is removed if the block fails first."""
    path = directory.real_path(path)
    is_new = not os.path.lexists(path)
    try:
        with open(path) as store:
            yield store
    except BaseException:
        if is_new and directory.is_store(path):
            with open(path, readonly=True) as store:
                facts = store.info()
            if not (facts["writer"]["active"] or facts["samples_ever"] or facts["buffers"]):
                shutil.rmtree(path)
        raise


def prepared_put(
    handle: Handle,
    keys: Keys,
    partition: str,
    fields: Any,
    tags: Any,
    parser: Parser,
    *,
    single: bool = False,
) -> Put:
    """Check a put. With `single` it is of one key, one tag, and fields with no batch dimension."""
    if single:
        keys, tags = [check_name(keys, "key")], None if tags is None else [tags]
    if fields is None and tags is None:
        raise InvalidInputError("a put needs at least one of fields and tags")
    put = Put.checked(keys, partition, tags, tagging.encoder(handle.options))
    if fields is None:
        return put
    from tqlite.tensors import encode

    count = len(put.keys)
    columns = encode.sample_columns(fields) if single else encode.batch_columns(fields, count)
    if parser is not None:
        from tqlite.tensors.parser import parse

        columns = parse(columns, count, parser)
    return Put(put.partition, put.keys, put.tags, encode.blocks(columns, handle.options.pickling))


def _quietly(done: int, total: int) -> None:
    pass


def _partition(name: str) -> str:
    return check_name(name, "partition")


class Store:
    """Samples on disk, by partition and key. Make one with `tqlite.open`.

    It is safe across threads and `fork`, and pickles as its path and options.
    """

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    @property
    def path(self) -> str:
        """Its directory, with links resolved."""
        return self._handle.path

    @property
    def closed(self) -> bool:
        """Whether `close` was called."""
        return self._handle.closed

    def __repr__(self) -> str:
        try:
            partitions = self.partitions()
        except TqliteError as error:
            return f"<tqlite.Store {self.path!r}, {'closed' if self.closed else error}>"
        count = sum(partition["samples"] for partition in partitions.values())
        mode = ", read-only" if self._handle.options.readonly else ""
        return (
            f"<tqlite.Store {self.path!r}{mode}, {count} samples, partitions: "
            f"{listed(list(partitions), 5)}>"
        )

    def _repr_html_(self) -> str | None:
        if self.closed:
            return None
        return notebook.of_partitions(repr(self), self.partitions(cleared=True))

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Flush and let go of the store. Results and datasets stay usable."""
        try:
            consumers.before_closing(self._handle)
        finally:
            self._handle.close()

    def flush(self) -> None:
        """Make every put so far survive a power cut, and publish it to other hosts."""
        self._handle.flush()

    def kv_put(
        self,
        key: str,
        partition_id: str,
        fields: "Mapping[str, Any] | TensorDict | None" = None,
        tag: Mapping[str, Any] | None = None,
        data_parser: Parser = None,
    ) -> KVBatchMeta:
        """Put one sample: add or replace the named fields, and merge the tag.

        >>> store.kv_put("a", "train", {"ids": torch.arange(3), "text": "hi"}, tag={"step": 1})
        """
        put = prepared_put(self._handle, key, partition_id, fields, tag, data_parser, single=True)
        return of_batch(self._handle.put(put), self._handle.options)

    async def async_kv_put(
        self,
        key: str,
        partition_id: str,
        fields: "Mapping[str, Any] | TensorDict | None" = None,
        tag: Mapping[str, Any] | None = None,
        data_parser: Parser = None,
    ) -> KVBatchMeta:
        """As `kv_put`, without blocking the event loop. Concurrent puts share their syncs."""
        given = key, partition_id, fields, tag, data_parser
        prepare = functools.partial(prepared_put, self._handle, *given, single=True)
        batch = await asynchronous.put(self._handle, prepare, small=not data_parser)
        return of_batch(batch, self._handle.options)

    def kv_batch_put(
        self,
        keys: Keys,
        partition_id: str,
        fields: "Mapping[str, Any] | TensorDict | None" = None,
        tags: Sequence[Mapping[str, Any]] | None = None,
        data_parser: Parser = None,
    ) -> KVBatchMeta:
        """Put a batch, atomically. Each field is a column with one row a key.

        >>> store.kv_batch_put(["a", "b"], "train", {"reward": torch.tensor([0.5, 1.0])})
        """
        put = prepared_put(self._handle, keys, partition_id, fields, tags, data_parser)
        return of_batch(self._handle.put(put), self._handle.options)

    async def async_kv_batch_put(
        self,
        keys: Keys,
        partition_id: str,
        fields: "Mapping[str, Any] | TensorDict | None" = None,
        tags: Sequence[Mapping[str, Any]] | None = None,
        data_parser: Parser = None,
    ) -> KVBatchMeta:
        """As `kv_batch_put`, without blocking the event loop. Concurrent puts share their syncs."""
        given = keys, partition_id, fields, tags, data_parser
        prepare = functools.partial(prepared_put, self._handle, *given)
        small = not data_parser and isinstance(keys, list) and len(keys) <= _SMALL_PUT
        batch = await asynchronous.put(self._handle, prepare, small=small)
        return of_batch(batch, self._handle.options)

    def kv_batch_get(
        self,
        keys: Keys,
        partition_id: str,
        select_fields: FieldNames | None = None,
        *,
        layout: Layout | None = None,
        pad_value: PadValue = 0,
    ) -> "TensorDict":
        """Copy out the fields that all these keys have, with rows in the order asked.

        `layout` is "jagged" (nested tensors), "dense" (stacked) or "padded" (with `pad_value`).
        By default tensors are jagged, and lists of numbers and NumPy arrays stay as they were put;
        with a `layout`, those become tensors too.
        """
        from tqlite.tensors import getting

        wanted = _partition(partition_id), check_keys(keys), reads.EXTENTS
        asked = None if select_fields is None else field_paths(select_fields)
        return getting.get(self._handle, reads.all_by_keys, wanted, asked, layout, pad_value)

    def kv_batch_get_by_meta(
        self,
        meta: KVBatchMeta,
        select_fields: FieldNames | None = None,
        *,
        layout: Layout | None = None,
        pad_value: PadValue = 0,
    ) -> "TensorDict":
        """As `kv_batch_get`, for the keys and fields of a meta."""
        if not isinstance(meta, KVBatchMeta) or meta.partition_id is None:
            raise InvalidInputError("meta must be a KVBatchMeta with a partition_id")
        fields: Any = meta.fields
        if select_fields is not None:
            fields = field_paths(select_fields)
            outside = [shown(path) for path in fields if path[0] not in (meta.fields or ())]
            if outside:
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
        """`{partition: {key: tag}}`, as of one moment, with keys in first-put order.

        `where` is an expression such as "step > 3 and sum(rewards) > 0", a mapping of values that
        must be equal, or a function of the tag. A name is a tag if the sample has it, else a field.
        """
        name = None if partition_id is None else _partition(partition_id)
        return listing.tags_by_key(self._handle, name, compile_where(where))

    def kv_clear(self, keys: Keys, partition_id: str) -> None:
        """Remove samples. Unknown and repeated keys are fine."""
        distinct = list(dict.fromkeys(check_keys(keys)))
        clearing.clear(self._handle, _partition(partition_id), reads.by_keys, distinct)

    async_kv_batch_get = asynchronous.twin(kv_batch_get)
    async_kv_batch_get_by_meta = asynchronous.twin(kv_batch_get_by_meta)
    async_kv_list = asynchronous.twin(kv_list)
    async_kv_clear = asynchronous.twin(kv_clear, writes=True)

    def clear_where(self, partition: str, where: Where) -> int:
        """Remove the samples that match, and count them. One that changes meanwhile stays."""
        if where is None:
            raise UsageError("clear_where needs a filter; to remove all, use clear_partition")
        with self.scan(_partition(partition), where=where, fields=()) as matching:
            return matching.clear()

    def clear_partition(self, partition: str) -> None:
        """Remove a partition with its samples, and what tasks have consumed of it."""
        clearing.clear_partition(self._handle, _partition(partition))

    def drop_fields(self, partition: str, names: Keys) -> None:
        """Remove fields from every sample of a partition that has them."""
        name, dropped = _partition(partition), frozenset(check_names(names, "field name"))
        self._handle.write(
            lambda changes: changes.drop_fields(name, dropped), durable=True, freeing=True
        )

    def wait(
        self,
        partition: str,
        *,
        fields: FieldNames | None = None,
        where: Where = None,
        count: int = 1,
        timeout: float | None = None,
    ) -> list[str]:
        """Block until at least `count` samples have `fields` and match, and return all their keys.

        Raises `TimeoutError` after `timeout` seconds.
        """
        name, test = _partition(partition), compile_where(where)
        paths = [] if fields is None else field_paths(fields)
        look = functools.partial(listing.ready_keys, self._handle, name, paths, test, count)
        return waiting.until(self._handle, look, timeout, f"{count} samples in partition {name!r}")

    def claim(
        self,
        partition: str,
        task: str,
        count: int,
        *,
        fields: FieldNames | None = None,
        where: Where = None,
        group_by: str | None = None,
        group_size: int | None = None,
        timeout: float | None = None,
    ) -> Claim:
        """Hold `count` samples for `task`, for the length of a `with` or `async with` block.

        It waits for samples that have `fields`, match `where`, and are neither held nor finished
        by the task, and raises `TimeoutError` after `timeout` seconds. With `group_by`, a tag or
        a field, they come as whole groups of `group_size`. Leaving the block finishes them. An
        exception or the death of the process gives them back, and after the third such failure
        they are set aside.

        >>> with store.claim("train", "score", 8, fields="text") as meta:
        ...     texts = store.kv_batch_get_by_meta(meta)["text"]
        """
        asked = partition, task, count, fields, where, group_by, group_size, timeout
        return Claim(self._handle, claim.Wanted.checked(*asked))

    def tasks(self, partition: str | None = None) -> list[TaskStatus]:
        """For each task of `claim` or `get_meta`: how many samples are waiting, held, finished and
        set aside, its rate, and its oldest wait."""
        return status.of_all(self._handle, None if partition is None else _partition(partition))

    def retry(self, partition: str, task: str) -> int:
        """Offer a task the samples that it has set aside again, and count them."""
        return endings.retry(self._handle, _partition(partition), check_name(task, "task"))

    def scan(
        self,
        partition: str | None = None,
        *,
        keys: Keys | None = None,
        ids: Iterable[int] | None = None,
        where: Where = None,
        fields: FieldNames | None = None,
        sort: str | None = None,
        limit: int | None = None,
        cleared: bool = False,
        missing: Missing = "error",
    ) -> Scan:
        """The samples of one partition, or of all, as they are now. It needs no torch.

        They come in first-put order, or in that of `keys` or of `ids`, or by `sort`: an expression,
        descending after a minus, in which a tensor by itself counts as its sum. `where` is as in
        `kv_list`. `fields` are names, or expressions such as "sum(rewards)", and `fields=()` reads
        no values. `cleared` adds the samples that `keep_cleared` has kept. A key or an id that does
        not exist is an error, unless `missing="skip"`.

        >>> for sample in store.scan("train", sort="-reward", limit=3):
        ...     print(sample.key, sample.tag, sample.fields["reward"])
        """
        if keys is not None and ids is not None:
            raise UsageError("choose samples by keys or by ids, not by both")
        if partition is None and (keys is not None or ids is not None):
            raise UsageError("keys and ids are those of one partition, so name it")
        wanted = scan.Wanted(
            None if partition is None else _partition(partition),
            None if keys is None else check_names(keys, "key"),
            None if ids is None else [check_count("an id", each, 0) for each in ids],
            compile_where(where),
            None if fields is None else field_paths(fields),
            None if sort is None else Order.of(check_name(sort, "sort")),
            None if limit is None else check_count("limit", limit, 0),
            bool(cleared),
            check_choice("missing", missing, ("error", "skip")) == "skip",
        )
        return Scan(self._handle, wanted)

    def follow(
        self,
        partition: str,
        *,
        where: Where = None,
        limit: int | None = None,
        cleared: bool = False,
    ) -> Iterator[list[Sample]]:
        """Yield lists of a partition's samples, without values: first those that are there, and
        then those that are put or changed, for ever or up to `limit`."""
        limit = None if limit is None else check_count("limit", limit, 0)
        name, test = _partition(partition), compile_where(where)
        return following.follow(self._handle, name, test, limit, kept=cleared)

    def check_where(self, partition: str | None, where: Where, *, cleared: bool = False) -> None:
        """Raise `FieldNotFoundError`, offering the nearest name, if `where` has a name that no
        sample has. A filter by itself takes such a name for one that is yet to be put."""
        if test := compile_where(where):
            spelling.check_in_store(self._handle, partition, [test], kept=cleared)

    def stats(
        self,
        partition: str | None = None,
        *,
        by: Keys = (),
        fields: Keys = (),
        where: Where = None,
        cleared: bool = False,
    ) -> list[GroupStats]:
        """Counts, ranges, lengths and histograms of `fields`, or of all fields and tags.

        There is an entry for each partition, or for each of its values of `by`. Both take
        expressions. A tensor's figures are over its elements, but a per-token reward is summed.

        >>> [(each["group"], each["fields"]["reward"]["mean"]) for each in store.stats(by="step")]
        """
        grouping, wanted = check_names(by, "name"), check_names(fields, "field name")
        with self.scan(partition, where=where, cleared=cleared) as samples:
            return stats.gather(samples, grouping, wanted)

    def export_to(
        self,
        target: StorePath,
        partition: str | None = None,
        *,
        where: Where = None,
        fields: FieldNames | None = None,
        cleared: bool = False,
        format: Format | None = None,
        replace: bool = False,
        progress: Progress | None = None,
    ) -> int:
        """Write samples to a .jsonl or .parquet file, or merge them into a store, and count them.

        They are chosen as in `scan`. The `format` goes by the name's ending, and is "store" for
        none; "-" is standard output. A file that exists, or a key that the other store has, is an
        error unless `replace`. `progress` is called with how much is done, and how much there is.
        """
        path, progress = self._other_path(target), progress or _quietly
        format = transport.format_of(path, format)
        with self.scan(partition, where=where, fields=fields, cleared=cleared) as samples:
            if format == "store":
                with creating(path) as other:
                    return stores.put_all(
                        other._handle, samples._with_progress(progress), replace=replace
                    )
            if path == transport.STANDARD_STREAM:
                sys.stdout.flush()
                return samples._write(sys.stdout.buffer, format, progress)
            with files.new_file(path, replace=replace) as draft, builtins.open(draft, "wb") as file:
                return samples._write(file, format, progress)

    def import_from(
        self,
        source: Any,
        partition: str | None = None,
        *,
        key: str | None = None,
        tags: Keys = (),
        dtypes: "Mapping[str, str | torch.dtype] | None" = None,
        format: SourceFormat | None = None,
        replace: bool = False,
        progress: Progress | None = None,
    ) -> int:
        """Put the rows of files, folders, patterns, stores or Arrow streams, and count them.

        `source` is a path, a Hugging Face dataset, an Arrow stream such as a DataFrame, or a list
        of those. Files are JSON, CSV, Parquet, Arrow or images. All rows arrive or none, and no
        stored field is replaced unless `replace`. Your own rows go to `partition`. Their keys are
        in the column `key` ("key" by default), or else are their numbers. The columns in `tags`
        become tags, and columns of numbers tensors, of the `dtypes` given by column.

        >>> store.import_from("shards/*.parquet", "train", key="id", tags="language")
        """
        from tqlite.formats import importing, users  # Other commands start sooner without them.

        if format is not None:
            check_choice("format", format, get_args(SourceFormat))
        options = users.Options(
            None if partition is None else _partition(partition),
            key,
            check_names(tags, "column"),
            {column: name_of(dtype) for column, dtype in (dtypes or {}).items()},
            replace,
        )
        moved = progress or _quietly

        def samples_of(path: str) -> Iterator[Sample]:
            with (
                open(self._other_path(path), readonly=True) as other,
                other.scan(cleared=True) as samples,
            ):
                yield from samples._with_progress(moved)

        return importing.run(self._handle, source, format, options, samples_of, moved)

    def map(
        self,
        partition: str,
        function: Callable[[dict[str, Any]], Any],
        *,
        outputs: Keys,
        fields: DatasetFields | None = None,
        tags: Keys = (),
        where: Where = None,
        missing: Missing = "error",
        batch_size: int = 256,
        processes: int = 1,
        progress: Progress | None = None,
    ) -> int:
        """Add fields to the samples that lack any of `outputs`, and count those samples.

        `function` gets a batch as a dataset yields it, with "_key", and returns a dict of columns.
        Each batch is put at once, so a run that was stopped goes on when it is run again. `fields`
        are by default those that all these samples have. `progress` replaces the bar.

        >>> store.map("train", lambda batch: tokenizer(batch["text"]), outputs="input_ids")
        """
        from tqlite.data import mapping

        if not (names := check_names(outputs, "output")):
            raise InvalidInputError("outputs must name at least one field")
        check_count("processes", processes, 1)
        self._handle.writer()
        with self.scan(_partition(partition), where=where, fields=()) as samples:
            work = mapping.Work.left_in(samples, names)
        if not work.keys:
            return 0
        dataset = self.dataset(
            partition,
            fields=work.fields if fields is None else fields,
            tags=tags,
            keys=work.keys,
            missing=missing,
            batch_size=batch_size,
            with_keys=True,
            transform=mapping.putting(self._handle, partition, function, names),
            tail="exact",
            rank=0,
            world_size=1,
        )
        return mapping.run(dataset, len(dataset.indexed()), processes, progress)

    def _other_path(self, path: StorePath) -> str:
        if directory.real_path(path) == self.path:
            raise UsageError("the source and the target are the same store")
        return os.path.expanduser(path)

    def partitions(self, *, cleared: bool = False) -> dict[str, PartitionInfo]:
        """Each partition's counts, sizes and fields. `cleared` adds those of kept samples."""
        return self._handle.read(info.partitions, cleared)

    def info(self) -> StoreInfo:
        """Counts, sizes, settings, views, buffers and the writer, as JSON values."""
        return info.info(self._handle)

    def verify(self, *, progress: Progress | None = None) -> list[verification.Problem]:
        """Check the catalog, and every key, tag and value. The list is empty when all is sound."""
        return list(verification.verify(self._handle, progress))

    def compact(
        self,
        partition: str | None = None,
        *,
        compress: bool = False,
        drop_cleared: Where | bool = False,
        max_cleared_bytes: int | None = None,
        progress: Progress | None = None,
    ) -> int:
        """Free all dead space now, and return how many bytes that was. Safe beside other processes.

        `compress` rewrites all values with zstd. Samples kept by `keep_cleared` stay, apart from
        those that `drop_cleared` (a filter, or True) matches and the oldest beyond
        `max_cleared_bytes`, in `partition` or in the whole store.
        """
        handle = self._handle
        if max_cleared_bytes is not None and max_cleared_bytes < 0:
            raise InvalidInputError(
                f"max_cleared_bytes must not be negative, not {max_cleared_bytes}"
            )
        chosen = handle.read(lambda db: reads.chosen_partitions(db, partition, kept=True))
        before = handle.read(reads.segment_totals).size
        dropped = []
        if drop_cleared is not False and drop_cleared is not None:
            test = None if drop_cleared is True else compile_where(drop_cleared)
            dropped = clearing.matching_kept(handle, chosen, test)
        only = None if partition is None else chosen[0]
        clearing.drop_kept(handle, dropped, only, max_cleared_bytes)
        handle.writer().upkeep.compact(compress, progress)
        return max(0, before - handle.read(reads.segment_totals).size)

    def save_checkpoint(
        self,
        checkpoint_dir: StorePath,
        metadata: Mapping[str, Any] | None = None,
        *,
        cleared: bool = True,
    ) -> None:
        """Save the state as of one moment, as a store of its own, with `metadata` of JSON values.

        `cleared=False` leaves the kept samples out. An older checkpoint in that directory is
        replaced. Anything else there is an error.
        """
        tasks = consumers.tasks_of_caller(self._handle)
        checkpoints.save(
            self._handle, checkpoint_dir, metadata, with_kept=cleared, callers_tasks=tasks
        )

    def load_checkpoint(self, checkpoint_dir: StorePath) -> dict[str, Any]:
        """Replace the state by a checkpoint's, for every process, and return its metadata.

        Kept samples stay. With `keep_cleared`, those that this removes join them.
        """
        return checkpoints.load(self._handle, checkpoint_dir)

    def take_over(self) -> None:
        """Become the writer of a shared disk. Call it only if you know its last writer is dead."""
        self._handle.take_over()

    def from_schema(
        self,
        partition: str,
        schema: "Mapping[Any, tuple[Sequence[int], torch.dtype] | Mapping[str, Any]] | None" = None,
        *,
        batch_size: int | Sequence[int],
        existsok: bool = False,
        storage: Literal["memmap"] | None = None,
        device: "torch.device | str | None" = None,
    ) -> "Buffer":
        """Allocate a zero-filled buffer on disk, whose rows `commit` turns into samples.

        `schema` maps each name to (element shape, dtype). Without one, the first write of a field
        allocates it. With `existsok`, a buffer of that schema and batch size that the partition has
        already is returned as it is. `storage` and `device` are as in `TensorDict.from_schema`, and
        can only be "memmap" and the CPU.
        """
        from tqlite.buffers import buffer, checks

        checks.check_place(storage, device)
        return buffer.allocate(self._handle, _partition(partition), schema, batch_size, existsok)

    def buffer(self, partition: str) -> "Buffer":
        """Reopen a buffer, from any process."""
        from tqlite.buffers import buffer

        return buffer.reopen(self._handle, _partition(partition))

    def add_view(
        self,
        name: str,
        partition: str,
        *,
        fields: DatasetFields | None = None,
        tags: Keys = (),
        where: Where = None,
    ) -> None:
        """Store a choice of fields, tags and samples under a name, for `dataset(view=name)`."""
        from tqlite.data.views import View

        View.checked(partition, fields, tags, where).save(self._handle, name)

    def remove_view(self, name: str) -> None:
        """Forget a view, if there is one of that name. Its samples stay."""
        name = check_name(name, "view name")
        self._handle.write(lambda changes: changes.set_note("view", name, None))

    def dataset(
        self,
        partition: str | None = None,
        *,
        view: str | None = None,
        fields: DatasetFields | None = None,
        tags: Keys = (),
        keys: Keys | None = None,
        where: Where = None,
        missing: Missing = "error",
        cleared: bool = False,
        batch_size: int | None = None,
        max_tokens: int | None = None,
        layout: Literal["auto"] | Layout = "auto",
        pad_value: PadValue = 0,
        with_keys: bool = False,
        with_lengths: bool = False,
        max_length: int | None = None,
        pad_side: Literal["right", "left"] = "right",
        with_masks: bool = False,
        pack: int | None = None,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        shuffle: bool | Literal["blocks"] = False,
        seed: int = 0,
        tail: Literal["even", "drop", "exact"] = "even",
        rank: int | None = None,
        world_size: int | None = None,
        snapshot: "Snapshot | None" = None,
    ) -> "Dataset":
        """An `IterableDataset` of dicts, over a partition or a stored `view` as it is now.

        What it holds: `fields` (all by default; `{"new": ("stored", slice(0, 8))}` renames and
        cuts), and `tags` as columns, of the samples in `keys` that match `where`. With `cleared`,
        kept samples too. One that lacks a field or tag is an error, unless `missing="skip"`.
        Another dataset's `snapshot` selects its very samples again.

        What it yields: samples, or batches of `batch_size` rows, or of similar lengths within
        `max_tokens` (rows times the longest). `layout="auto"` stacks the fields whose rows are
        alike and makes the others jagged; "padded" fills them with `pad_value`, on `pad_side`.
        `max_length` cuts longer rows. `with_keys`, `with_lengths` and `with_masks` add "_key",
        "_lengths" and "_masks". `pack` joins the samples into dense rows of that many elements, and
        adds "position_ids". `transform` is applied to each item last.

        Who gets what: with `shuffle`, each epoch has an order of its own, from `seed`; "blocks"
        keeps neighbours near each other, for data larger than memory. Epochs are divided among
        `DataLoader` workers and among the ranks, which it finds out unless given `rank` and
        `world_size`. `tail="even"` gives all ranks the same number of steps, "drop" leaves out what
        does not fill a step, and "exact" yields each sample once, in any number.

        >>> DataLoader(store.dataset("train", batch_size=32, shuffle=True), batch_size=None)
        """
        from tqlite.data import dataset, order, ranks, selection, shaped, shares, sweeps, views

        these_ranks = ranks.Ranks(rank, world_size)
        meeting = shares.meeting_for_new_dataset(these_ranks)
        with meeting.sharing_failure() if meeting else contextlib.nullcontext():
            query = views.Query.checked(
                self._handle, partition, view, fields, tags, keys, where, missing, cleared
            )
            extras = with_keys, with_lengths, bool(max_tokens)
            style = shaped.Style(layout, pad_value, *extras, max_length, pad_side, with_masks, pack)
            sharding = order.Sharding(these_ranks.world_size, batch_size, max_tokens, tail)
            shuffling = order.Shuffle(shuffle, seed)
            wanted = None if snapshot is None else selection.Snapshot(*snapshot)
            with contextlib.ExitStack() as stack:
                if shuffling.on is True:
                    stack.enter_context(sweeps.head_start(self._handle, query, sharding.world_size))
                batcher = shares.agreed_batcher(self._handle, query, style, wanted, meeting)
            share = shares.Share(batcher, sharding, shuffling, these_ranks, meeting)
            return dataset.Dataset(share, transform)
