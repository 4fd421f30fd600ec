"""Objects as cells of a table: lists, dicts, plain values, and images in Hugging Face's form."""

import contextlib
import io
from collections.abc import Mapping
from typing import Any

from tqlite.values import images
from tqlite.values.images import RawImage
from tqlite.values.sample import name_text, plain


def readable(value: Any) -> Any:
    if type(value) is RawImage:
        with contextlib.suppress(ImportError, OSError):
            return {"bytes": value.data if value.format else _as_file(value), "path": None}
    if isinstance(value, Mapping):
        return {name_text(name): readable(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(readable, value))
    return value if type(value) is bytes else plain(value)


def _as_file(pixels: RawImage) -> bytes:
    file = io.BytesIO()
    pixels.open().save(
        file, "PNG" if pixels.mode in ("1", "L", "LA", "P", "RGB", "RGBA") else "TIFF"
    )
    return file.getvalue()


def has_images(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(has_images, value.values() if isinstance(value, Mapping) else value))
    return type(value) is RawImage


def with_images(cell: Any) -> Any:
    """The reverse of `readable`, for images."""
    if isinstance(cell, list):
        return list(map(with_images, cell))
    if not isinstance(cell, dict):
        return cell
    if cell.keys() == {"bytes", "path"} and type(cell["bytes"]) is bytes:
        return images.of_file(cell["bytes"])
    return {name: with_images(item) for name, item in cell.items()}
