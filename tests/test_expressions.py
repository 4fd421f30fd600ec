import pytest

TAGS = {
    "a": {"score": 0.9, "split": "train", "my tag": 1, "info": {"ok": True}, "done": True},
    "b": {"score": 0.1, "split": "val", "limit": 0.5, "pair": [1, 2], "done": False},
    "c": {"score": None, "split": "test"},
    "d": {},
}


@pytest.mark.parametrize(
    ("where", "keys"),
    [
        ({"split": "train"}, "a"),
        ({"score": None}, "c"),
        ({"pair": (1, 2)}, "b"),
        (lambda tag: "split" not in tag, "d"),
        ("score > 0.5 and split in ('train', 'val')", "a"),
        ("split != 'train'", "bc"),
        ("not split == 'train'", "bc"),
        ("not (score > 0.5)", "b"),
        ("not (limit > 1 and score > 0.5)", "b"),
        ("limit > 0 or split == 'test'", "bc"),
        ("split not in ['train']", "bc"),
        ("-1 < score <= 0.1", "b"),
        ("score < limit", "b"),
        ("score == null", "c"),
        ("score is not None", "ab"),
        ("tag['my tag'] == 1 and info.ok == true", "a"),
        ("'ai' in split", "a"),
        ("not done", "b"),
        ("pair == (1, 2) and pair[0] == 1", "b"),
        ("split.__class__ != 1", ""),
    ],
)
def test_where_selects_by_tag_and_a_missing_tag_never_matches(store, where, keys):
    store.kv_batch_put(list(TAGS), "p", tags=list(TAGS.values()))
    assert "".join(store.kv_list("p", where=where)["p"]) == keys


@pytest.mark.parametrize(
    "where",
    [
        "",
        "split = 'a'",
        "print(1)",
        "a == open('x', 'w')",
        "a + 1 > 2",
        "1 == 1",
        "a\0",
        "not " * 5000 + "a",
        "(" * 500,
        "a" * 200000,
        3,
    ],
    ids=range(11),
)
def test_text_that_is_no_comparison_is_refused_and_never_run(store, where):
    with pytest.raises(ValueError, match="where"):
        store.kv_list(where=where)
