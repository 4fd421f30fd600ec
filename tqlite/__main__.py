"""`python -m tqlite`, which is the `tqlite` command."""

import importlib

importlib.import_module("tqlite_cli.main").main(prog_name="tqlite")
