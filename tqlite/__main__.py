"""`python -m tqlite`, which is the `tqlite` command."""

import runpy

runpy.run_module("tqlite_cli", run_name="__main__")
