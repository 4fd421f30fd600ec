"""Two hosts on one disk.

Set TQLITE_TEST_MOUNTS=A:B to two mounts of one network filesystem to test on it. Without that, each
host is a process that is told a boot id of its own, on a local directory that is declared shared.
"""

import os
import signal
import time
import uuid

import pytest
import torch
from support import FORK, cli, column

import tqlite
from tqlite import crashpoints
from tqlite.disk import appender, byte_locks, mounts
from tqlite.engine import hosts


class Host:
    """A process that evaluates expressions, with `store` open."""

    def __init__(self, name, path, kind, setup):
        self._pipe, theirs = FORK.Pipe()
        self.process = FORK.Process(target=self._serve, args=(theirs, name, path, kind, setup))
        self.process.start()
        theirs.close()
        self("store")

    @staticmethod
    def _serve(pipe, name, path, kind, setup):
        if kind:
            os.environ["TQLITE_DISK"] = kind
        mounts._boot, appender._LARGEST_SEGMENT, hosts.HEARTBEAT_WATCH = lambda: name, 1 << 18, 2.5
        setup()
        store = tqlite.open(path)

        def put(key, value=1):
            store.kv_put(key, "p", {"x": torch.full((9000,), value)})

        def values():
            return {
                key: column(store, key, "p", "x")[0].unique().item()
                for key in store.kv_list().get("p", ())
            }

        names = {**globals(), **locals()}
        while True:
            try:
                result = eval(pipe.recv(), names)
                pipe.send(result if isinstance(result, dict | list | int | float | str) else None)
            except OSError as error:
                pipe.send(error)

    def __call__(self, expression):
        self._pipe.send(expression)
        assert self._pipe.poll(120)
        if isinstance(result := self._pipe.recv(), Exception):
            raise result
        return result

    def kill(self):
        self.process.kill()
        self.process.join()


@pytest.fixture
def start(tmp_path):
    real, started, name = os.environ.get("TQLITE_TEST_MOUNTS"), [], uuid.uuid4().hex
    folders = dict(zip("ab", real.split(":") if real else [tmp_path] * 2, strict=True))

    def start(host, kind=None if real else "shared", setup=lambda: None):
        started.append(Host(host, f"{folders[host]}/{name}", kind, setup))
        return started[-1]

    yield start
    for host in started:
        host.kill()


def until(host, expression, expected):
    deadline = time.monotonic() + 30
    while (found := host(expression)) != expected and time.monotonic() < deadline:
        time.sleep(0.1)
    assert found == expected


def test_a_live_reader_sees_publications_and_the_writers_host_sees_everything(start):
    writer, neighbour, reader = start("a"), start("a"), start("b")
    writer("put('first')")
    assert neighbour("values()") == {"first": 1}
    until(reader, "values()", {"first": 1})
    assert reader("store.info()['publication_age']") >= 0
    for step in range(20):
        [writer, neighbour][step % 2](
            f"(put('first', {step}), put('other', {step}), store.flush())"
        )
        assert reader("values()") == {"first": step, "other": step}
    assert (
        reader("len([name for name in os.listdir(store.path + '/hosts') if 'published' in name])")
        == 2
    )
    writer("store.close()")
    neighbour("(put('last'), store.close())")
    assert reader("values()")["last"] == 1
    assert reader("store.info()['publication_age']") is None


def test_a_second_host_is_refused_until_the_first_closes(start):
    first, second = start("a"), start("b")
    first("put('a')")
    with pytest.raises(tqlite.WriterConflictError, match=f"process {first.process.pid}"):
        second("put('b')")
    first("store.close()")
    second("(put('b'), store.close())")
    back = start("a")
    back("put('c')")
    assert (back("values()"), back("store.verify()")) == ({"a": 1, "b": 1, "c": 1}, [])


def test_a_closed_writer_lets_go_though_its_process_still_reads(start):
    first, second = start("a"), start("b")
    first("(put('a'), reader := tqlite.open(store.path, readonly=True), store.close())")
    second("(put('b'), store.flush())")
    assert first("list(reader.kv_list()['p'])") == ["a", "b"]


def test_a_buffer_is_read_on_another_host_only_once_its_writer_has_closed(start):
    first, second = start("a"), start("b")
    first("(store.from_schema('b', batch_size=[2]).__setitem__(1, {'x': 7}), store.flush())")
    read = "tqlite.open(store.path, readonly=True).buffer('b')['x'].tolist()"
    with pytest.raises(tqlite.WriterConflictError, match="stale"):
        second(read)
    first("store.close()")
    assert second(read) == [0, 7]


@pytest.mark.parametrize("point", [None, "takeover:claimed", "takeover:carried"])
def test_takeover_after_a_kill_starts_from_every_acknowledged_put(start, point):
    first, second = start("a"), start("b")
    second("values()")  # What it caches now must not mislead it later.
    first("[put(str(n), n) for n in range(50)]")
    first.kill()
    expected = {str(n): n for n in range(50)}
    until(second, "values()", expected)
    if point:
        doomed = start(
            "b",
            setup=lambda: setattr(
                crashpoints,
                "hook",
                lambda name: name == point and os.kill(os.getpid(), signal.SIGKILL),
            ),
        )
        with pytest.raises(EOFError):
            doomed("put('never')")
    second("put('more')")
    assert (second("values()"), second("store.verify()")) == (expected | {"more": 1}, [])


def test_a_dataset_on_another_host_finishes_while_the_writer_clears(start):
    writer, reader = start("a"), start("b")
    writer("([put(str(n), n) for n in range(30)], store.flush())")
    reader("next(batches := iter(store.dataset('p', batch_size=3)))")
    writer(
        "(store.kv_clear(list(map(str, range(0, 30, 2))), 'p'), store.compact(), "
        "store.clear_partition('p'), store.compact())"
    )
    assert reader("[n for batch in batches for n in batch['x'][:, -1].tolist()]") == list(
        range(3, 30)
    )
    reader.kill()
    until(writer, "os.listdir(store.path + '/segments')", [])


def locks_stay_on_the_host():
    byte_locks.try_to_take = lambda *_, **__: True
    byte_locks.take = byte_locks.held_by_others = lambda *_: None


@pytest.mark.parametrize("kind", ["shared-nolock", "shared"])
def test_without_locks_a_second_writer_is_still_refused(start, kind):
    first, second = (start(name, kind, locks_stay_on_the_host) for name in "ab")
    first("put('a')")
    with pytest.raises(tqlite.WriterConflictError):
        second("put('b')")


def test_without_locks_takeover_needs_the_users_word_and_fences_the_old_writer(start):
    first, second = (start(name, "shared-nolock", locks_stay_on_the_host) for name in "ab")
    first("put('a')")
    os.kill(first.process.pid, signal.SIGSTOP)
    with pytest.raises(tqlite.WriterConflictError, match="tqlite takeover"):
        second("put('b')")
    second("cli('takeover', store.path, '--yes')")
    second("put('b')")
    os.kill(first.process.pid, signal.SIGCONT)
    with pytest.raises(OSError):
        first("put('late')")
    assert second("values()") == {"a": 1, "b": 1}


def test_without_locks_deletion_waits_out_a_grace_period(start):
    writer = start("a", "shared-nolock")
    writer("(put('a'), store.kv_clear('a', 'p'), store.compact())")
    assert writer("os.listdir(store.path + '/segments')")
    writer("(os.environ.update(TQLITE_GRACE='0'), store.compact())")
    assert writer("os.listdir(store.path + '/segments')") == []


@pytest.mark.parametrize(
    ("filesystem", "options", "kind"),
    [
        ("ext4", "rw", "local"),
        ("nfs4", "rw,local_lock=none", "shared"),
        ("nfs", "rw,nolock", "shared-nolock"),
        ("lustre", "rw,flock", "shared"),
        ("lustre", "rw,localflock", "shared-nolock"),
        ("fuse.sshfs", "rw", "shared-nolock"),
    ],
)
def test_filesystems_are_told_apart(filesystem, options, kind):
    assert mounts.classify(filesystem, set(options.split(","))) == kind


__all__ = ["cli"]  # For the hosts' expressions.


def test_the_next_host_is_offered_what_a_killed_one_held(start):
    first, second = start("a"), start("b")
    first("[put('a'), put('b')]")
    first("globals().setdefault('claim', store.claim('p', 't', 1)).__enter__().size")
    first("store.flush()")
    assert second("[store.tasks()[0][name] for name in ('held', 'waiting')]") == [1, 1]
    first.kill()
    until(second, "store.tasks()[0]['waiting']", 2)
    assert second("store.claim('p', 't', 2).__enter__().keys") == ["a", "b"]
    assert second("[values(), store.info()['shared_bytes'] > 0]") == [{"a": 1, "b": 1}, True]
