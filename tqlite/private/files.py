"""Where Pillow and Hugging Face's datasets keep track of their files."""

import io
import json
import os
from pathlib import Path
from typing import Any

from tqlite.private import unsupported


def open_file_of(image: Any) -> io.IOBase | None:
    """Once a frame is decoded, only `_fp` still has the file of an animation. Without it, the image
    is stored as pixels, or refused if it has several frames."""
    files = (vars(image).get(name) for name in ("fp", "_fp"))
    return next((file for file in files if isinstance(file, io.IOBase) and not file.closed), None)


def saved_shards(folder: Path) -> list[Path]:
    """Those that `save_to_disk` has left. The folder may also hold caches, and older shards."""
    state = json.loads((folder / "state.json").read_bytes())
    try:
        return [folder / os.path.basename(each["filename"]) for each in state["_data_files"]]
    except (KeyError, TypeError):
        raise unsupported(
            "datasets",
            f"the shards of {folder} cannot be found",
            "import what datasets.load_from_disk returns",
        ) from None
