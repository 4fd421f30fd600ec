"""From what users name as a source to its inputs, each of which can be read twice."""

import contextlib
import dataclasses
import glob
import json
import os
import re
import shutil
import sys
import tempfile
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from tqlite.engine import directory
from tqlite.errors import InvalidInputError, InvalidTypeError, UsageError, brief, listed
from tqlite.formats import image_folders, json_files, streams, transport
from tqlite.formats.tables import Table
from tqlite.private.files import saved_shards

_SUFFIXES = {
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "arrow"),
    **dict.fromkeys(image_folders.SUFFIXES, "images"),
    **{f".{name}": name for name in ("json", "csv", "tsv")},
}
_OPENINGS = {
    b"PAR1": "parquet",
    b"ARROW1": "arrow",
    b"\xff\xff\xff\xff": "arrow",
    b"{": "json",
    b"[": "json",
}
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclasses.dataclass
class Input:
    """`read` is told whether its tables are only surveyed. A store has none."""

    name: str
    size: int
    read: Callable[[bool], Iterator[Table]] | None
    constants: dict[str, Any] = dataclasses.field(default_factory=dict)

    def tables(self, *, surveying: bool = False) -> Iterator[Table]:
        assert self.read
        filled = filter(len, self.read(surveying))
        return (table.with_constants(self.constants) for table in filled)


def _format_by_name(path: str) -> str | None:
    stem, suffix = os.path.splitext(path.lower())
    return _SUFFIXES.get(os.path.splitext(stem)[1] if suffix in streams.SUFFIXES else suffix)


def _natural(path: object) -> list[Any]:
    """So that shard 2 comes before shard 10."""
    return [
        int(part) if at % 2 else part for at, part in enumerate(re.split("([0-9]+)", str(path)))
    ]


class Finder:
    """Its `stack` holds the temporary files, in which pipes and streams are kept."""

    def __init__(self, stack: contextlib.ExitStack, format: str | None) -> None:
        self._stack, self._format = stack, format

    def inputs(self, source: Any) -> list[Input]:
        sources = source if isinstance(source, list | tuple) else [source]
        if not sources:
            raise UsageError("there is nothing to import: the list of sources is empty")
        inputs = [each for one in sources for each in self._of_source(one)]
        _type_constants(inputs)
        return inputs

    def _temporary(self) -> str:
        folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="tqlite-"))
        return os.path.join(folder, "source")

    def _of_source(self, source: Any) -> list[Input]:
        if not isinstance(source, str | os.PathLike):
            return [self._of_stream(source)]
        path = os.path.expanduser(os.fsdecode(source))
        if path == transport.STANDARD_STREAM:
            return [self._of_pipe(sys.stdin.buffer, "standard input")]
        directory.real_path(path)  # Refuses a URL.
        if os.path.lexists(path) or not glob.has_magic(path):
            return self._of_path(path)
        matches = sorted(glob.glob(path, recursive=True), key=_natural)
        if "**" in path:  # It matches what is inside the folders too.
            matches = [each for each in matches if not os.path.isdir(each)]
        if not matches:
            raise FileNotFoundError(f"no file matches {path!r}")
        root = re.split(r"[^/]*[*?\[]", path)[0] or "."
        if all(_format_by_name(each) == "images" for each in matches):
            return [_of_images(root, [Path(each) for each in matches], None)]
        return _within(root, [each for match in matches for each in self._of_path(match)])

    def _of_stream(self, stream: Any) -> Input:
        name, is_dataset = f"the {type(stream).__name__}", hasattr(stream, "with_format")
        if is_dataset and isinstance(stream, dict):
            raise _several_splits(name, list(stream))
        if not (is_dataset or hasattr(stream, "__arrow_c_stream__")):
            raise InvalidTypeError(
                "a source must be a path, a Hugging Face dataset or an Arrow stream such as a "
                f"DataFrame, or a list of those, not {brief(stream)}"
            )
        files, path = transport.needing_arrow("arrow_files"), self._temporary()
        files.spool(stream, path)
        return Input(
            name, os.path.getsize(path), lambda _: files.arrow(path, name, reads_paths=is_dataset)
        )

    def _copied(self, contents: IO[bytes]) -> str:
        with open(path := self._temporary(), "wb") as file:
            shutil.copyfileobj(contents, file, 1 << 20)
        return path

    def _of_pipe(self, pipe: IO[bytes], name: str) -> Input:
        path = self._copied(pipe)
        if not os.path.getsize(path):
            raise InvalidInputError(f"{name} is empty")
        return self._of_file(path, name)

    def _of_path(self, path: str) -> list[Input]:
        os.stat(path)
        if directory.is_store(path) or self._format == "store":
            return [Input(path, 0, None)]
        if os.path.isdir(path):
            return self._of_folder(Path(path))
        if not os.path.isfile(path):
            with open(path, "rb") as pipe:
                return [self._of_pipe(pipe, path)]
        if (self._format or _format_by_name(path)) == "images":
            return [_of_images(os.path.dirname(path) or ".", [Path(path)], None)]
        return [self._of_file(path, path)]

    def _of_file(self, path: str, name: str) -> Input:
        with streams.opened(path, name) as (contents, file):
            opening = streams.opening(contents)
            sniffed = (format for start, format in _OPENINGS.items() if opening.startswith(start))
            format = self._format or _format_by_name(name) or next(sniffed, None)
            is_compressed = contents is not file
        if is_compressed and format in ("parquet", "arrow"):  # These are not read in order.
            with streams.opened(path, name) as (contents, _):
                path = self._copied(contents)
        return Input(name, os.path.getsize(path), _reader(path, name, format))

    def _of_folder(self, folder: Path) -> list[Input]:
        if (folder / "dataset_dict.json").exists():
            raise _several_splits(
                str(folder), json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            )
        if (folder / "state.json").exists() and (folder / "dataset_info.json").exists():
            return [self._of_file(str(path), str(path)) for path in saved_shards(folder)]
        by_format: dict[str | None, list[Path]] = {}
        for file in sorted(_files_in(folder), key=_natural):
            by_format.setdefault(_format_by_name(file.name), []).append(file)
        unknown = by_format.pop(None, [])
        if self._format:
            by_format = {self._format: by_format.get(self._format) or unknown}
        if "images" in by_format:
            about = [each for each in folder.glob("metadata.*") if _format_by_name(each.name)]
            metadata = self._of_file(str(about[0]), str(about[0])) if about else None
            others = [each for files in by_format.values() for each in files if each not in about]
            if len(others) == len(by_format["images"]):
                return [_of_images(str(folder), others, metadata)]
        if len(by_format) > 1:
            raise UsageError(
                f"{folder} holds files of the formats {listed(sorted(map(str, by_format)))}; "
                "choose one with format= (--format in a shell), or name the files with a pattern"
            )
        if not any(by_format.values()):
            raise InvalidInputError(
                f"{folder} is no store, and holds no files that can be imported"
            )
        [files] = by_format.values()
        return _within(str(folder), [self._of_file(str(file), str(file)) for file in files])


def _files_in(folder: Path) -> Iterator[Path]:
    """Writers of shards keep their notes and drafts under names that start with . or _."""

    def refuse(error: OSError) -> None:
        raise error

    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if name[0] not in "._" or "=" in name]
        for name in files:
            if name[0] != "." and (name[0] != "_" or _format_by_name(name) == "images"):
                yield Path(parent, name)


def _reader(path: str, name: str, format: str | None) -> Callable[[bool], Iterator[Table]]:
    if format in ("json", "jsonl"):
        return lambda _: json_files.read(path, name, by_line=format == "jsonl")
    if format in ("csv", "tsv"):
        read = transport.needing_arrow("csv_files").read
        return lambda _: read(path, name, "\t" if format == "tsv" else None)  # type: ignore[no-any-return]
    if format not in ("parquet", "arrow"):
        raise UsageError(
            f"cannot tell the format of {name}; give it as format= (--format in a shell)"
        )
    files = transport.needing_arrow("arrow_files")
    if format == "arrow":
        return lambda _: files.arrow(path, name)  # type: ignore[no-any-return]
    return lambda surveying: files.parquet(path, name, surveying=surveying)  # type: ignore[no-any-return]


def _of_images(root: str, files: list[Path], metadata: Input | None) -> Input:
    about = metadata.tables if metadata else None
    return Input(root, len(files), lambda _: image_folders.read(root, files, about))


def _several_splits(name: str, splits: list[str]) -> UsageError:
    return UsageError(f"{name} has the splits {listed(splits)}; import each by itself")


def _within(root: str, inputs: list[Input]) -> list[Input]:
    """The folders named `column=value` between the root and a file are columns of its rows."""
    for each in inputs:
        for part in Path(os.path.relpath(each.name, root)).parent.parts:
            name, equals, value = map(urllib.parse.unquote, part.partition("="))
            if name and equals:
                each.constants[name] = None if value == _HIVE_NULL else value
    return inputs


def _type_constants(inputs: list[Input]) -> None:
    """A column of folders' names is of whole numbers if all of them are."""
    for name in {name for each in inputs for name in each.constants}:
        having = [each for each in inputs if each.constants.get(name) is not None]
        if all(re.fullmatch("0|-?[1-9][0-9]{0,17}", each.constants[name]) for each in having):
            for each in having:
                each.constants[name] = int(each.constants[name])
