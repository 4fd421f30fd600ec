"""The files of `Scan.save`."""

import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote

import numpy as np

from tqlite.disk import files
from tqlite.errors import UsageError
from tqlite.values import dtypes
from tqlite.values.dtypes import RawTensor
from tqlite.values.names import nest
from tqlite.values.sample import Sample, plain, to_json


def save(path: str, samples: Iterable[Sample], *, replace: bool) -> int:
    write = {".pt": _write_pt, ".npz": _write_npz}.get(os.path.splitext(path)[1].lower())
    if write is None:
        raise UsageError(f"values are saved to a .pt or .npz file, not {path!r}; or export them")
    with files.new_file(path, replace=replace) as draft:
        return write(draft, samples)


def _named(samples: Iterable[Sample]) -> Iterator[tuple[str, Sample]]:
    """A key that comes again, as a cleared one can, gets a number."""
    taken: set[str] = set()
    for sample in samples:
        name, count = sample.key, 1
        while name in taken:
            name = f"{sample.key}#{(count := count + 1)}"
        taken.add(name)
        yield name, sample


def _for_torch(value: Any) -> Any:
    """Only what `torch.load` reads without trust."""
    from tqlite.tensors import convert

    if isinstance(value, RawTensor) and not value.dtype.startswith("python:"):
        return convert.from_bytes(bytearray(value.data), value.dtype, value.itemsize, value.shape)
    if isinstance(value, np.ndarray) and (tensor := convert.from_numpy(value)) is not None:
        return tensor
    if isinstance(value, Mapping):
        return {
            name if isinstance(name, str | int) else str(name): _for_torch(item)
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(map(_for_torch, value))
    return value if isinstance(value, bytes) and value else plain(value)


def _write_pt(path: str, samples: Iterable[Sample]) -> int:
    """`{key: {field: value}}`."""
    import torch

    saved = {name: _for_torch(nest(sample._values)) for name, sample in _named(samples)}
    with open(path, "wb") as file:
        torch.save(saved, file)
    return len(saved)


def _write_npz(path: str, samples: Iterable[Sample]) -> int:
    """An array for each `key/field`."""
    count = 0
    with zipfile.ZipFile(path, "w") as archive:
        for name, sample in _named(samples):
            count += 1
            for field, value in sample._values.items():
                entry = "/".join(map(_quoted, (name, *field))) + ".npy"
                with archive.open(entry, "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, _as_array(value), allow_pickle=False)
    return count


def _quoted(name: str) -> str:
    """An archive's names are paths."""
    return quote(name, " #:,=+@") if name.strip(".") else name.replace(".", "%2E") + "%"


def _as_array(value: Any) -> dtypes.Array:
    if isinstance(value, RawTensor):
        return dtypes.to_array(value)
    return np.array(value if isinstance(value, str) else to_json(plain(value)))
