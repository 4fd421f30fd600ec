"""Hugging Face's datasets, into a store and out of one."""

import io

import datasets
import numpy as np
import pytest
from PIL import Image

import tqlite


def jpeg(shade):
    file = io.BytesIO()
    Image.new("RGB", (32, 24), (shade, 0, 0)).save(file, "JPEG")
    return file.getvalue()


@pytest.mark.parametrize("form", ["live", "streamed", "saved", "parquet"])
def test_a_dataset_with_images_comes_in_and_goes_out(store, tmp_path, form):
    files = [jpeg(shade) for shade in (0, 100, 200)]
    cells = [{"bytes": data, "path": None} for data in files]
    if form == "live":
        (tmp_path / "2.jpg").write_bytes(files[2])
        cells[2] = {"bytes": None, "path": str(tmp_path / "2.jpg")}
    whole = datasets.Dataset.from_dict({"image": cells, "ids": [[1], [], [2, 3]]})
    source = whole.cast_column("image", datasets.Image()).select([2, 0])
    if form == "streamed":
        source = source.to_iterable_dataset()
    elif form == "saved":
        source.save_to_disk(source := tmp_path / "saved", num_shards=2)
    elif form == "parquet":
        source.to_parquet(source := tmp_path / "in.parquet")

    assert store.import_from(source, "p") == 2
    assert [each.fields["image"].data for each in store.scan("p")] == [files[2], files[0]]
    assert [row.tolist() for row in store.kv_batch_get(["0", "1"], "p")["ids"]] == [[2, 3], [1]]

    store.export_to(tmp_path / "out.parquet")
    back = datasets.Dataset.from_parquet(str(tmp_path / "out.parquet"), cache_dir=str(tmp_path))
    assert np.array_equal(back[0]["image"], Image.open(io.BytesIO(files[2])))


def test_several_splits_are_named(store):
    split = datasets.Dataset.from_dict({"x": [1]})
    with pytest.raises(tqlite.UsageError, match="splits 'train', 'test'"):
        store.import_from(datasets.DatasetDict(train=split, test=split), "p")
