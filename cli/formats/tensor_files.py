"""The files of `tqlite get --output`."""

import zipfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from urllib.parse import quote

import numpy as np

from tqlite.values.names import nest
from tqlite.values.objects import RawTensor

from .. import arrays, display
from ..samples import Sample
from ..terminal import to_json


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
    if isinstance(value, dict):
        return {
            name if isinstance(name, str | int) else str(name): _for_torch(item)
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(map(_for_torch, value))
    return value if isinstance(value, bytes) and value else display.plain(value)


def write_pt(path: str, samples: Iterable[Sample]) -> int:
    """`{key: {field: value}}`."""
    import torch

    saved = {name: _for_torch(nest(sample.fields)) for name, sample in _named(samples)}
    with open(path, "wb") as file:
        torch.save(saved, file)
    return len(saved)


def write_npz(path: str, samples: Iterable[Sample]) -> int:
    """An array for each `key/field`. Names are quoted, because an archive's names are paths."""
    count = 0
    with zipfile.ZipFile(path, "w") as archive:
        for name, sample in _named(samples):
            count += 1
            for field, value in sample.fields.items():
                parts = (
                    quote(part, " #:,=+@") if part.strip(".") else part.replace(".", "%2E") + "%"
                    for part in (name, *field)
                )
                text = (
                    None
                    if isinstance(value, RawTensor)
                    else value
                    if isinstance(value, str)
                    else to_json(display.plain(value))
                )
                with archive.open("/".join(parts) + ".npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(
                        member,
                        arrays.to_array(value) if text is None else np.array(text),
                        allow_pickle=False,
                    )
    return count


WRITERS: dict[str, Callable[[str, Iterable[Sample]], int]] = {".pt": write_pt, ".npz": write_npz}
