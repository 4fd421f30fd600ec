"""Objects to bytes and back, in a form that needs no trust to read.

The first byte gives the form: `s` is UTF-8 text, `j` is JSON, and `x` is the 8-byte length of a
JSON text, that text, and binary data. In the last, {"$": kind, "v": [...]} stands for what JSON
lacks.
"""

import json
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from tqlite.errors import (
    DamagedError,
    InvalidInputError,
    InvalidTypeError,
    PickleNotAllowedError,
    TqliteError,
)
from tqlite.values import images, pickles, standard
from tqlite.values.dtypes import RawTensor
from tqlite.values.extents import Bytes
from tqlite.values.images import RawImage
from tqlite.values.pickles import Pickled
from tqlite.values.standard import RawTorch

Pickling = Literal["refused", "unsigned", "signed"]  # What becomes of a value that needs pickle.

MAX_DEPTH = 100
MAX_ITEMS = 1 << 27
SCALARS = {str, float, bool, type(None)}  # JSON holds every value of these types.

_LARGE = 1 << 20
# A tensor or an array from this size on is aligned in its object, so that it can be read in place.
_IN_PLACE, _ALIGNMENT = 32 << 10, 8
_TEXT, _JSON, _EXTENDED = b"sjx"
_NAMES = {str}
_HEAD = 9  # Bytes before the JSON of the `x` form.
_WIDEST_INT = 1 << 1024  # Python refuses to print a much longer one in decimal.
_dumps = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, check_circular=False).encode


Raw = RawTensor | RawImage | RawTorch | Pickled  # What `decode` leaves for its caller to open.


_RAW_TYPES = frozenset(get_args(Raw))


class _TooNestedError(InvalidInputError):
    pass


class Encoder:
    """`other` turns a value of an unknown type into a `RawTensor` or a list, or returns None.

    It is asked about a value of the `usual` type before anything else is tried.
    """

    def __init__(
        self,
        pickling: Pickling = "refused",
        other: Callable[[Any], Any] = lambda value: None,
        usual: type | None = None,
    ) -> None:
        self.pickling, self._other, self._usual = pickling, other, usual

    def encode(self, value: Any) -> bytes:
        return b"".join(self.parts(value))

    def parts(self, value: Any) -> list[Bytes]:
        """Its bytes, not yet joined. Those of tensors and large arrays are not copied."""
        if type(value) is str:
            return [of_text(value)]
        try:
            return self._parts(value)
        except _TooNestedError:
            if self.pickling == "refused":
                raise
        return self._parts(self._pickled(value))  # Pickle keeps what is shared or circular so.

    def _parts(self, value: Any) -> list[Bytes]:
        self._blobs: list[Bytes] = []
        self._size = self._items = 0
        self._extended = self._is_aligned = False
        self._seen: dict[int, tuple[Any, Any, int]] = {}
        text = _dumps(self._node(value, 0)).encode("utf-8", "surrogatepass")
        if not self._extended:
            return [b"j" + text]
        if self._is_aligned:  # So is the next value then.
            text += b" " * (-(_HEAD + len(text)) % _ALIGNMENT)
            self._pad()
        return [b"x" + len(text).to_bytes(8, "little") + text, *self._blobs]

    def _node(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in SCALARS:
            return value
        if kind is int:
            return value if abs(value) < _WIDEST_INT else self._marked("int", hex(value))
        if depth >= MAX_DEPTH:
            raise _TooNestedError(f"it nests deeper than {MAX_DEPTH} levels, or contains itself")
        # Remembered, so that a list that holds one list many times over is counted, not walked.
        if id(value) in self._seen:
            _, node, items = self._seen[id(value)]
            self._items += items
        else:
            before = self._items
            node = self._composite(value, depth + 1)
            self._seen[id(value)] = value, node, self._items - before
        if self._items > MAX_ITEMS:
            raise _TooNestedError(f"it holds over {MAX_ITEMS} items; use a tensor or an array")
        return node

    def _composite(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is self._usual and type(raw := self._other(value)) is RawTensor:
            return self._tensor(raw)
        if kind is list:
            return self._nodes(value, depth)
        if kind is dict and "$" not in value and _NAMES.issuperset(map(type, value)):
            return dict(zip(value, self._nodes(value.values(), depth), strict=True))
        if described := standard.taken_apart(value):
            name, parts = described
            return self._marked(name, *self._nodes(parts, depth))
        return self._leaf(value, depth)

    def _nodes(self, values: Any, depth: int) -> list[Any]:
        self._items += len(values)
        if are_scalars(values):
            return list(values)
        return [self._node(value, depth) for value in values]

    def _marked(self, kind: str, *parts: Any) -> dict[str, Any]:
        self._extended = True
        return {"$": kind, "v": parts}

    def _blob(self, data: Bytes) -> tuple[int, int]:
        self._blobs.append(data)
        self._size += len(data)
        return self._size - len(data), self._size

    def _pad(self) -> None:
        self._blob(bytes(-self._size % _ALIGNMENT))

    def _elements(self, data: Bytes) -> tuple[int, int]:
        if len(data) >= _IN_PLACE:
            self._is_aligned = True
            self._pad()
        return self._blob(data)

    def _tensor(self, raw: RawTensor) -> dict[str, Any]:
        return self._marked("tensor", raw.dtype, raw.itemsize, raw.shape, self._elements(raw.data))

    def _leaf(self, value: Any, depth: int) -> Any:
        if type(value) in (bytes, memoryview):
            return self._marked("bytes", self._blob(bytes(value)))
        if type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic):
            array = np.asarray(value)
            if array.dtype.kind == "O":
                return self._marked(
                    "objects", array.shape, self._node(array.ravel().tolist(), depth)
                )
            if not array.dtype.hasobject:
                described = self._node(np.lib.format.dtype_to_descr(array.dtype), depth)
                shape = None if isinstance(value, np.generic) else array.shape
                return self._marked("array", described, shape, self._elements(_bytes_of(array)))
        raw: Any = value if isinstance(value, Raw) else self._raw(value)
        if type(raw) is list:
            return self._node(raw, depth)
        if type(raw) is RawTensor:
            return self._tensor(raw)
        if type(raw) is RawImage and raw.format:
            described = raw.format, raw.frame, raw.mode, raw.size
            return self._marked("image file", *described, self._blob(raw.data))
        if type(raw) is RawImage:
            extras = self._node([raw.palette, raw.info], depth)
            return self._marked("image", raw.mode, raw.size, self._blob(raw.data), extras)
        signature = [] if raw.signature is None else [raw.signature]
        return self._marked("pickle", raw.type_name, self._blob(raw.data), *signature)

    def _raw(self, value: Any) -> Any:
        if (known := self._other(value)) is not None:
            return known
        if not images.is_image(value):
            return self._pickled(value)
        if file := images.as_its_file(value):
            return file
        if images.frame_count(value) > 1:
            raise InvalidTypeError(
                f"this image has {images.frame_count(value)} frames, and was changed or its file "
                "is gone; store a list of its frames, or image.copy() for the current one"
            )
        return images.raw(value)

    def _pickled(self, value: Any) -> Pickled:
        name = pickles.type_name(value)
        if self.pickling == "refused":
            raise PickleNotAllowedError(
                f"a {name} can only be stored by pickle; open the store with sign_pickles=True, "
                "or with allow_pickle=True"
            )
        return pickles.pickled(value, name, sign=self.pickling == "signed")


def are_scalars(values: Collection[Any]) -> bool:
    """Whether JSON holds each as it is."""
    kinds = set(map(type, values))
    return kinds <= SCALARS or (kinds == {int} and max(map(abs, values)) < _WIDEST_INT)


def _bytes_of(array: NDArray[Any]) -> Bytes:
    return array.ravel().view(np.uint8) if array.nbytes >= _LARGE else array.tobytes()


def of_text(value: str) -> bytes:
    return b"s" + value.encode("utf-8", "surrogatepass")


def of_json(value: Any) -> bytes:
    """As `Encoder.encode`, for a list or a dict that is known to be nothing but JSON."""
    return ("j" + _dumps(value)).encode("utf-8", "surrogatepass")


def decode_json(data: NDArray[np.uint8], starts: NDArray[np.int64]) -> list[Any] | None:
    """Many objects that lie back to back, parsed as one array. None unless all are JSON."""
    if (data[starts] != _JSON).any():
        return None
    text = np.append(data, np.uint8(ord("]")))
    text[starts], text[0] = ord(","), ord("[")
    try:
        values = json.loads(str(text.data, "utf-8", "surrogatepass"))
    except (ValueError, RecursionError):
        return None
    return values if len(values) == len(starts) else None


class _OpenError(Exception):
    """Carries an error that is not the stored bytes' fault past the check for damage."""


def decode(
    values: Sequence[memoryview],
    opened: Callable[[Raw], Any] = lambda raw: raw,
) -> list[Any]:
    """The objects. `opened` makes the real thing of each `Raw` value in them.

    Large tensors and arrays may be views of `values`, if those can be written to.
    """
    try:
        return _decoded(values, opened)
    except _OpenError as error:
        cause = error.args[0]
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
        RuntimeError,
        SyntaxError,
        SystemError,  # NumPy, on text that is not Unicode.
    ) as error:
        raise DamagedError(f"it is not a well-formed object ({error})") from None
    raise cause


def _decoded(values: Sequence[memoryview], opened: Callable[[Any], Any]) -> list[Any]:
    blobs = memoryview(b"")  # Of the value that is being parsed.

    def revive(node: dict[str, Any]) -> Any:
        if "$" not in node:
            return node
        kind, parts = node["$"], node["v"]
        made = _KINDS[kind](blobs, *parts) if kind in _KINDS else standard.MAKERS[kind](*parts)
        if type(made) not in _RAW_TYPES:
            return made
        try:
            return opened(made)
        except Exception as error:
            if type(made) is Pickled or isinstance(error, TqliteError | ImportError):
                raise _OpenError(error) from None
            raise

    decoded: list[Any] = []
    parse = None
    for value in values:
        form = value[0]
        if form == _TEXT:
            decoded.append(str(value[1:], "utf-8", "surrogatepass"))
        elif form == _JSON:
            decoded.append(json.loads(str(value[1:], "utf-8", "surrogatepass")))
        elif form == _EXTENDED:
            end = _HEAD + int.from_bytes(value[1:_HEAD], "little")
            blobs, parse = value[end:], parse or json.JSONDecoder(object_hook=revive).raw_decode
            decoded.append(parse(str(value[_HEAD:end], "utf-8", "surrogatepass"))[0])
        else:
            raise ValueError("unknown form")
    return decoded


def _cut(blobs: memoryview, span: list[int], size: int | None = None) -> memoryview:
    start, end = span
    if not 0 <= start <= end <= len(blobs) or size not in (None, end - start):
        raise ValueError("binary data of the wrong size")
    return blobs[start:end]


def _count(shape: list[int]) -> int:
    count = 1
    for length in shape:
        if type(length) is not int or length < 0:
            raise ValueError("a bad shape")
        count *= length
    return count


def _elements(blobs: memoryview, span: list[int], shape: list[int], itemsize: int) -> Bytes:
    """Bytes that are aligned, and can be written to."""
    data = _cut(blobs, span, _count([*shape, itemsize]))
    if len(data) >= _IN_PLACE and not data.readonly and itemsize <= _ALIGNMENT:
        if np.frombuffer(data, np.uint64, 1).flags.aligned:
            return np.frombuffer(data, np.uint8)
    return bytearray(data)


def _tensor(blobs: memoryview, dtype: str, itemsize: int, shape: Any, span: Any) -> RawTensor:
    data = _elements(blobs, span, shape, itemsize)
    return RawTensor(str.__str__(dtype), itemsize, tuple(shape), data)


def _array(blobs: memoryview, described: Any, shape: Any, span: Any) -> Any:
    dtype = np.lib.format.descr_to_dtype(described)
    if dtype.hasobject:
        raise ValueError("pointers in an array")
    array = np.ndarray(shape or (), dtype, _elements(blobs, span, shape or [], dtype.itemsize))
    return array[()] if shape is None else array


def _objects(_: memoryview, shape: Any, items: list[Any]) -> Any:
    return np.fromiter(items, object, len(items)).reshape(shape)


def _image(blobs: memoryview, mode: str, size: Any, span: Any, extras: Any) -> RawImage:
    data = bytes(_cut(blobs, span))
    width, height = size
    if _count(size) > 8 * len(data) or max(size) >= 1 << 24:
        raise ValueError("an image larger than its bytes")
    return RawImage(str.__str__(mode), (width, height), data, extras[0], dict(extras[1]))


def _image_file(
    blobs: memoryview, format: str, frame: int, mode: str, size: Any, span: Any
) -> RawImage:
    width, height = size
    _count([frame, width, height])
    if format not in images.FORMATS:
        raise ValueError("an unknown format of image")
    data = bytes(_cut(blobs, span))
    return RawImage(str.__str__(mode), (width, height), data, format=format, frame=frame)


def _pickle(blobs: memoryview, name: str, span: Any, *signature: str) -> Pickled:
    return Pickled(str.__str__(name), bytes(_cut(blobs, span)), *map(str.__str__, signature))


# The kinds that have binary data, or no Python type of their own. `standard` has the others.
_KINDS: dict[str, Callable[..., Any]] = {
    "int": lambda _, digits: int(digits, 16),
    "bytes": lambda blobs, span: bytes(_cut(blobs, span)),
    "array": _array,
    "objects": _objects,
    "tensor": _tensor,
    "image": _image,
    "image file": _image_file,
    "pickle": _pickle,
}
