"""PIL images as plain values, and back."""

import io
import numbers
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqlite.errors import InvalidInputError
from tqlite.private import files

if TYPE_CHECKING:
    import PIL.Image


# The formats whose files are kept. No other decoder is ever run. That of JPEG opens MPO too.
FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP", "AVIF", "MPO")


@dataclass(frozen=True)
class RawImage:
    """A PIL image without PIL, as a scan gives it. With a `format`, `data` is its file, which was
    at that `frame`. Otherwise it is its pixels, and `palette` None or its mode and its bytes."""

    mode: str
    size: tuple[int, int]
    data: bytes
    palette: tuple[str, bytes] | None = None
    info: dict[str, Any] = field(default_factory=dict)
    format: str | None = None
    frame: int = 0

    def __repr__(self) -> str:
        return f"<image {self.mode} {self.size[0]}x{self.size[1]}>"

    def open(self) -> "PIL.Image.Image":
        """The `PIL.Image.Image`, decoded."""
        from PIL import Image

        if self.format:
            image = _opened(self.data, self.frame)
            image.load()
            vars(image)["_tqlite_file"] = self.data  # So that it can be put again as it is.
            return image
        image = Image.frombytes(self.mode, self.size, self.data)
        if self.palette:
            image.putpalette(self.palette[1], self.palette[0])
        image.info.update(self.info)
        return image


def is_image(value: Any) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


def frame_count(image: Any) -> int:
    return getattr(image, "n_frames", 1)


def raw(image: Any) -> RawImage:
    """Of an image with one frame."""
    data = image.tobytes()  # Loads the file, and with it the palette.
    palette = image.palette and (image.palette.mode, bytes(image.getpalette(image.palette.mode)))
    info = {name: _builtin(value) for name, value in image.info.items()}
    return RawImage(image.mode, image.size, data, palette or None, info)


def _builtin(value: Any) -> Any:
    """An equal value in place of PIL's own kinds of text, flag and fraction."""
    if type(value) is tuple:
        return tuple(map(_builtin, value))
    if not type(value).__module__.startswith("PIL."):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int(value)
    return float(value) if isinstance(value, numbers.Rational) else value


def _opened(data: bytes, frame: int = 0) -> "PIL.Image.Image":
    from PIL import Image

    Image.init()
    decoders = [name for name in FORMATS if name in Image.OPEN]
    image = Image.open(io.BytesIO(data), formats=decoders)
    if frame:
        image.seek(frame)
    return image


def of_file(data: bytes, frame: int = 0) -> RawImage:
    """It is decoded once, as cheaply as can be, so that a broken file is refused now."""
    try:
        image = _opened(data, frame)
        described = RawImage(image.mode, image.size, data, format=image.format, frame=frame)
        image.draft(None, (1, 1))
        image.load()
    except ImportError as error:
        raise ImportError("this needs Pillow; install tqlite with its extra [images]") from error
    except Exception as error:  # Decoders raise all kinds.
        cause = "its format is none of " + ", ".join(FORMATS) if "identify" in str(error) else error
        raise InvalidInputError(f"the image cannot be decoded: {cause}") from None
    return described


def as_its_file(image: Any) -> RawImage | None:
    """None unless the file that it came from is at hand, and still gives this very image."""
    try:
        data = _file_of(image) if image.format in FORMATS else None
        if data is None:
            return None
        original, is_decoded = _opened(data, image.tell()), not getattr(image, "tile", None)
        if is_decoded and _contents(original) != _contents(image):
            return None
        if (original.mode, original.size, original.info) != (image.mode, image.size, image.info):
            return None
    except (OSError, ValueError, EOFError):
        return None
    if is_decoded:
        return RawImage(image.mode, image.size, data, format=image.format, frame=image.tell())
    return of_file(data, image.tell())


def _contents(image: Any) -> tuple[bytes, Any]:
    return image.tobytes(), image.palette and image.getpalette(None)


def _file_of(image: Any) -> bytes | None:
    if data := vars(image).get("_tqlite_file"):
        return data  # type: ignore[no-any-return]
    if file := files.open_file_of(image):
        position = file.tell()
        file.seek(0)
        data = file.read()
        file.seek(position)
        return data  # type: ignore[no-any-return]
    name = getattr(image, "filename", None)
    return Path(os.fsdecode(name)).read_bytes() if name and os.path.isfile(name) else None
