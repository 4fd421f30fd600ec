"""tqlite under TransferQueue's name, for the programs that `tqlite run` starts."""

import os

FOLDER = os.path.dirname(__file__)


def environment() -> dict[str, str]:
    """The variables by which `import transfer_queue` gives tqlite in all descendants.

    Launchers often replace `PYTHONPATH`. So wherever tqlite is installed, Python also runs the
    start-up files of `building.py`, which act on the second variable.
    """
    paths = filter(None, [FOLDER, os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(paths), "TQLITE_STAND_IN": "1"}
