"""Stored images as small pictures. Each is encoded anew, so no stored byte reaches the browser."""

import base64
import hashlib
import importlib.util
import io
import warnings
from typing import Any

import numpy as np

from tqlite import RawImage

SIDE = 384
_FORMATS = {b"\x89PNG\r\n": "PNG", b"\xff\xd8\xff": "JPEG", b"GIF8": "GIF", b"RIFF": "WEBP"}
_SMALLEST_SIDE = 8
_DATA_URL = "data:image/"


def is_image(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        if value.dtype != np.uint8 or value.ndim != 3:
            return False
        height, width, channels = _channels_last(value).shape
        return channels in (1, 3, 4) and min(height, width) >= _SMALLEST_SIDE
    if isinstance(value, bytes):
        return value.startswith(tuple(_FORMATS))
    return isinstance(value, RawImage) or (isinstance(value, str) and value.startswith(_DATA_URL))


def _channels_last(array: Any) -> Any:
    return array.transpose(1, 2, 0) if array.shape[0] < _SMALLEST_SIDE else array


def _opened(value: Any) -> Any:
    from PIL import Image

    if isinstance(value, np.ndarray):
        return Image.fromarray(_channels_last(value).squeeze())
    if isinstance(value, str):
        value = base64.b64decode(value.partition(",")[2])
    if isinstance(value, RawImage):
        if value.format not in _FORMATS.values() or value.frame:
            return value.open()
        value = value.data  # Unlike `open`, this lets a JPEG be decoded at the size that is needed.
    return Image.open(io.BytesIO(value), formats=list(_FORMATS.values()))


def _digest(value: Any) -> bytes:
    data = value.data if isinstance(value, RawImage) else value
    data = data.encode(errors="replace") if isinstance(data, str) else np.asarray(data).tobytes()
    return hashlib.sha1(repr(getattr(value, "size", "")).encode() + data).digest()


class Pictures:
    """Equal images become one picture."""

    def __init__(self) -> None:
        self.urls: list[str] = []
        self.pixels_decoded = 0
        self.lacks_pillow = False
        self._known: dict[bytes, dict[str, Any] | None] = {}

    def add(self, value: Any) -> dict[str, Any] | None:
        """What the page needs to show it, or None if it cannot be decoded."""
        digest = _digest(value)
        if digest not in self._known:
            self.lacks_pillow = importlib.util.find_spec("PIL") is None
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    self._known[digest] = self._add(_opened(value))
            except Exception:  # Decoders raise all kinds.
                self._known[digest] = None
        return self._known[digest]

    def _add(self, image: Any) -> dict[str, Any]:
        described = {"image": len(self.urls), "brief": "image of {}x{}".format(*image.size)}
        image.draft(None, (SIDE, SIDE))
        self.pixels_decoded += image.width * image.height
        has_alpha = image.mode.endswith("A") or "transparency" in image.info
        image = image.convert("RGBA" if has_alpha else "RGB")
        image.thumbnail((SIDE, SIDE))
        kind, file = "png" if has_alpha or image.getcolors(64) else "jpeg", io.BytesIO()
        image.info.clear()
        image.save(file, kind)
        self.urls.append(f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}")
        return described

    def forget_after(self, count: int) -> None:
        """For the pictures of a group that has not fitted."""
        del self.urls[count:]
        self._known = {d: e for d, e in self._known.items() if not e or e["image"] < count}
