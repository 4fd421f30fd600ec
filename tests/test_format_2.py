"""A store that release 0.2.0 wrote, with what format 2 has added."""

import pytest
from format_2.write import ARCHIVE, KEYS, fields, tag
from support import contents, run, same

import tqlite


@pytest.mark.parametrize("readonly", [True, False])
def test_it_opens_whole(tmp_path, readonly):
    run(["tar", "xzf", ARCHIVE, "-C", tmp_path])
    with tqlite.open(tmp_path / "store", readonly=readonly) as store:
        if not readonly:
            store.compact()
        expected = {("train", key): (tag(n), fields(n)) for n, key in enumerate(KEYS)}
        assert same(contents(store), expected)
        windows = store.dataset("train", fields={"x": ("paged and shared", slice(8000, 8003))})
        assert [each["x"].tolist() for each in windows] == [[6, 0, 1]] * 3 + [[7, 1, 2]] * 3
        assert store.info()["shared_bytes"] >= 4 * 72_000
        [kept] = store.scan("train", keys="gone", cleared=True)
        assert 0 < kept.put_at < kept.cleared_at
        [task] = store.tasks()
        assert (task["finished"], task["waiting"], task["set_aside_keys"]) == (2, 3, ["k2"])
        assert store.verify() == []
