"""The step of building tqlite that adds its start-up files. Only setuptools imports this."""

from pathlib import Path

from setuptools.command.build_py import build_py

# Every Python of the environment runs this as it starts, so it imports no more than it must.
_MODULE = """\
import os


def run():
    if os.environ.get("TQLITE_STAND_IN"):
        import tqlite.alias.stand_in
"""

# Python 3.15 reads the `.start` file (PEP 829), and then ignores the `.pth` file of that name.
_FILES = {
    "_tqlite_start.py": _MODULE,
    "tqlite-stand-in.start": "_tqlite_start:run\n",
    "tqlite-stand-in.pth": "import _tqlite_start; _tqlite_start.run()\n",
}


class BuildWithStartUpFiles(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel is not made from `build_lib`, but straight in the place to install to.
        install = self.get_finalized_command("install")
        folder = install.install_lib if self.editable_mode else self.build_lib
        for name, text in _FILES.items():
            Path(folder, name).write_text(text)
