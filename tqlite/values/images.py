"""PIL images as plain values, and back."""

import io
import numbers
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import PIL.Image


@dataclass(frozen=True)
class RawImage:
    """A PIL image without PIL, as a scan gives it. `palette` is None or its mode and its bytes."""

    mode: str
    size: tuple[int, int]
    data: bytes
    palette: tuple[str, bytes] | None
    info: dict[str, Any]

    def __repr__(self) -> str:
        return f"<image {self.mode} {self.size[0]}x{self.size[1]}>"

    def open(self) -> "PIL.Image.Image":
        """The `PIL.Image.Image`."""
        from PIL import Image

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


class AllFrames:
    """Pickles as the file of an image with several frames. PIL's own pickle keeps only one."""

    def __init__(self, image: Any) -> None:
        self._image = image

    def __reduce__(self) -> tuple[Any, ...]:
        frame, pixels = self._image.tell(), self._image.tobytes()
        data = self._file_bytes()
        if _at_frame(data, frame).tobytes() != pixels:
            raise TypeError("one of its frames was changed in memory; store a list of the frames")
        return _at_frame, (data, frame)

    def _file_bytes(self) -> bytes:
        file = getattr(self._image, "_fp", None)
        if file is None:  # WebP and AVIF hand their file to a decoder, and do not keep it.
            file = io.BytesIO()
            self._image.save(file, self._image.format, save_all=True, lossless=True)
        position = file.tell()
        file.seek(0)
        data = file.read()
        file.seek(position)
        return data


def _at_frame(data: bytes, frame: int) -> Any:
    from PIL import Image

    image = Image.open(io.BytesIO(data))
    image.seek(frame)
    return image
