"""Starting a program whose `import transfer_queue` gets tqlite."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterator

from tqlite import alias
from tqlite.disk.locks import UNDER_RUN
from tqlite.engine import attempts
from tqlite.engine.engine import Handle, Options
from tqlite.store import StorePath
from tqlite.transferqueue import current, settings
from tqlite.values import pickles

log = logging.getLogger("tqlite")


@contextlib.contextmanager
def program_environment(
    path: StorePath, *, keep_queue: bool = False, allow_pickle: bool = False, sync: bool = True
) -> Iterator[dict[str, str]]:
    """The environment in which a program for TransferQueue uses this store, as under `tqlite run`.

    It starts a new attempt, in which the queue is empty and what was left in it is kept. With
    `keep_queue`, the program goes on with the samples, the sampler and the polling mode.

    >>> with tqlite.program_environment("runs/today") as env:
    ...     subprocess.run(["python", "train.py"], env=env)
    """
    options = Options(sync=sync, allow_pickle=allow_pickle, sign_pickles=True)
    with contextlib.ExitStack() as stack:
        with contextlib.closing(Handle(path, Options(), create=True)) as handle:
            stack.enter_context(attempts.running(handle, keep_queue=keep_queue))
            settings.start_or_join(handle, {}, reset=not keep_queue)
            handle.engine.locks.leave_job()  # The program's own `init` is the one that counts.
        environment = os.environ | alias.environment() | current.environment(handle.path, options)
        key = os.path.abspath(pickles.key_path())
        try:
            pickles.make_key(key)
        except OSError as error:  # The user can keep no key, so this run gets one of its own.
            log.warning(
                "tqlite: %s; after this run, its pickled values will need allow_pickle=True", error
            )
            key = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "key")
            pickles.make_key(key)
        yield environment | {pickles.KEY_VARIABLE: key, UNDER_RUN: "1"}
