"""The docs match the product."""

import re

import click
import pytest
from support import ROOT, python

import tqlite
from tqlite_cli.main import main

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
TEXT = {name: page.read_text() for name, page in PAGES.items()}


@pytest.mark.parametrize("name", [name for name, text in TEXT.items() if "```python" in text])
def test_the_code_on_a_page_runs_and_prints_what_its_comments_say(name, tmp_path):
    """A block that begins with a file's name is a program, which tests/frameworks runs."""
    code = "\n".join(re.findall(r"```python\n(?!# \w+\.py)(.*?)```", TEXT[name], re.DOTALL))
    promised = re.findall(r"^ *print\(.*\)  # (.*)$", code, re.MULTILINE)
    assert python(code, cwd=tmp_path).splitlines() == promised


@pytest.mark.parametrize("name", main.commands)
def test_every_command_has_an_example_and_is_in_the_docs_with_its_options(name):
    command = main.commands[name]
    assert re.search(rf"Examples?:\n +tqlite {name} ", command.help)
    assert f"tqlite {name} STORE" in TEXT["cli.md"]
    for option in command.params:
        assert isinstance(option, click.Argument) or max(option.opts, key=len) in TEXT["cli.md"]


def test_every_public_name_is_in_the_docs():
    everything = "".join(TEXT.values())
    names = [
        *dir(tqlite),
        *(name for kind in (tqlite.Store, tqlite.Buffer, tqlite.Loader) for name in vars(kind)),
    ]
    assert [
        name
        for name in names
        if not name.startswith("_") and name.removeprefix("async_") not in everything
    ] == []


def test_links_lead_somewhere():
    for name, page in PAGES.items():
        for target in re.findall(r"\]\(([^)#:]+)[)#]", TEXT[name]):
            assert (page.parent / target).exists(), (name, target)
