"""The names that `__init__.py` imports lazily, for type checkers."""

from tqlite.alias.launching import program_environment as program_environment
from tqlite.buffers.buffer import Buffer as Buffer
from tqlite.data.dataset import Dataset as Dataset
from tqlite.data.loader import Loader as Loader
from tqlite.data.mixing import mix as mix
from tqlite.data.selection import Snapshot as Snapshot
from tqlite.data.stats import LoaderStats as LoaderStats
from tqlite.engine.info import PartitionInfo as PartitionInfo, StoreInfo as StoreInfo
from tqlite.engine.verification import Problem as Problem
from tqlite.errors import (
    AlreadyExistsError as AlreadyExistsError,
    ClosedError as ClosedError,
    DamagedError as DamagedError,
    DiskError as DiskError,
    FieldNotFoundError as FieldNotFoundError,
    FormatError as FormatError,
    InvalidInputError as InvalidInputError,
    InvalidTypeError as InvalidTypeError,
    KeyNotFoundError as KeyNotFoundError,
    PickleNotAllowedError as PickleNotAllowedError,
    ReadOnlyError as ReadOnlyError,
    SamplerError as SamplerError,
    SnapshotError as SnapshotError,
    StoreNotFoundError as StoreNotFoundError,
    TqliteError as TqliteError,
    UsageError as UsageError,
    WaitTimeoutError as WaitTimeoutError,
    WriterConflictError as WriterConflictError,
)
from tqlite.meta import KVBatchMeta as KVBatchMeta
from tqlite.queues.claim import Claim as Claim
from tqlite.queues.status import TaskStatus as TaskStatus
from tqlite.scans.scan import Scan as Scan
from tqlite.scans.stats import GroupStats as GroupStats
from tqlite.scans.tallies import Figures as Figures
from tqlite.store import Store as Store, creating as creating, open as open
from tqlite.transferqueue.batch_meta import BatchMeta as BatchMeta
from tqlite.transferqueue.client import (
    TransferQueueClient as TransferQueueClient,
    get_client as get_client,
)
from tqlite.transferqueue.current import (
    close as close,
    current_store as current_store,
    init as init,
)
from tqlite.transferqueue.functions import (
    async_kv_batch_get as async_kv_batch_get,
    async_kv_batch_get_by_meta as async_kv_batch_get_by_meta,
    async_kv_batch_put as async_kv_batch_put,
    async_kv_clear as async_kv_clear,
    async_kv_list as async_kv_list,
    async_kv_put as async_kv_put,
    get_metrics_endpoint as get_metrics_endpoint,
    kv_batch_get as kv_batch_get,
    kv_batch_get_by_meta as kv_batch_get_by_meta,
    kv_batch_put as kv_batch_put,
    kv_clear as kv_clear,
    kv_list as kv_list,
    kv_put as kv_put,
    load_checkpoint as load_checkpoint,
    save_checkpoint as save_checkpoint,
)
from tqlite.transferqueue.samplers import (
    BaseSampler as BaseSampler,
    GRPOGroupNSampler as GRPOGroupNSampler,
    RankAwareSampler as RankAwareSampler,
    SeqlenBalancedSampler as SeqlenBalancedSampler,
    SequentialSampler as SequentialSampler,
)
from tqlite.transferqueue.streaming import (
    StreamingDataLoader as StreamingDataLoader,
    StreamingDataset as StreamingDataset,
)
from tqlite.values.images import RawImage as RawImage
from tqlite.values.pickles import Pickled as Pickled
from tqlite.values.sample import FieldType as FieldType, Sample as Sample

__version__: str
