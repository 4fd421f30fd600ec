"""A folder of images as rows, each with its path as key, an `image`, and its folder as `label`."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tqlite.disk import threads
from tqlite.errors import InvalidInputError
from tqlite.formats.tables import DECLARED, OBJECTS, Column, Kind, Table, Values
from tqlite.values import images

SUFFIXES = (".jpg", ".jpeg", ".png", ".gif", ".webp", ".tif", ".tiff", ".bmp", ".avif")

_FILES_A_TABLE = 64


class _Images(Column):
    def __init__(self, files: Sequence[Path]) -> None:
        self._files = files

    def __getitem__(self, rows: Any) -> Column:
        return _Images(self._files[rows])

    def kind(self) -> Kind:
        return DECLARED

    def numbers(self) -> None:
        return None

    def objects(self, kind: Kind = OBJECTS) -> list[Any]:
        shares = threads.share(lambda files: list(map(_image, files)), self._files)
        return [image for share in shares for image in share]


def _image(file: Path) -> images.RawImage:
    try:
        return images.of_file(file.read_bytes())
    except InvalidInputError as error:
        raise InvalidInputError(f"{file}: {error}") from None


def read(
    root: str, files: list[Path], metadata: Callable[[], Iterator[Table]] | None
) -> Iterator[Table]:
    """`metadata` has more columns, and names each row's file in `file_name`."""
    by_key = {Path(os.path.relpath(file, root)).as_posix(): file for file in files}
    done = 0
    for table in metadata() if metadata else [_listing(root, list(by_key))]:
        for start in range(0, len(table), _FILES_A_TABLE):
            part = table.part(slice(start, start + _FILES_A_TABLE))
            if "file_name" not in part.columns:
                raise InvalidInputError(f"{table.source} has no column 'file_name'")
            keys = [os.path.normpath(str(key)) for key in part.columns.pop("file_name").keys()]  # noqa: SIM118
            for row, key in enumerate(keys):
                if key not in by_key:
                    raise InvalidInputError(
                        f"{part.source}, {part.place(row)}: there is no image {key!r}"
                    )
            columns = {
                "key": Values(keys),
                **part.columns,
                "image": _Images([by_key[key] for key in keys]),
            }
            done += len(keys)
            yield Table(columns, part.source, part.unit, part.places, done)


def _listing(root: str, keys: list[str]) -> Table:
    labels = [Path(key).parent.name or None for key in keys]
    columns: dict[str, Column] = {"file_name": Values(keys), "label": Values(labels)}
    return Table(columns, root, "image", range(1, len(keys) + 1))
