"""The step of building tqlite that adds its start-up file. Only setuptools imports this."""

from pathlib import Path

from setuptools.command.build_py import build_py

_LINE = 'import os; os.environ.get("TQLITE_STAND_IN") and __import__("tqlite.alias.stand_in")\n'


class BuildWithStartUpFile(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel is not made from `build_lib`, but straight in the place to install to.
        install = self.get_finalized_command("install")
        folder = install.install_lib if self.editable_mode else self.build_lib
        Path(folder, "tqlite-stand-in.pth").write_text(_LINE)
