"""The docs match the product."""

import ast
import inspect
import os
import re
import sys

import click
import pytest
from support import ROOT, python, run, script

import tqlite
from tqlite_cli.main import main

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
TEXT = {name: page.read_text() for name, page in PAGES.items()}


@pytest.mark.parametrize("name", [name for name, text in TEXT.items() if "```python" in text])
@pytest.mark.slow
def test_the_code_on_a_page_runs_and_prints_what_its_comments_say(name, tmp_path):
    """A block that begins with a file's name is a program, which the slow tests run."""
    code = "\n".join(re.findall(r"```python\n(?!# \w+\.py)(.*?)```", TEXT[name], re.DOTALL))
    promised = re.findall(r"^ *print\(.*\)  # (.*)$", code, re.MULTILINE)
    assert script(tmp_path, code).stdout.splitlines() == promised


@pytest.mark.slow
def test_the_commands_of_the_readme_run_after_its_program(tmp_path):
    [program] = re.findall(r"```python\n(.*?)```", TEXT["README.md"], re.DOTALL)
    [commands] = re.findall(r"```sh\n(tqlite .*?)```", TEXT["README.md"], re.DOTALL)
    python(program, cwd=tmp_path)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    done = run(["sh", "-ec", commands], cwd=tmp_path, env={"PATH": path})
    assert "hi" in done.stdout
    assert (tmp_path / "today.html").exists()
    with tqlite.open(tmp_path / "runs/next", readonly=True) as store:
        assert store.kv_list() == {"p": {"a": {}}}


@pytest.mark.parametrize("name", main.commands)
def test_every_command_has_an_example_and_is_in_the_docs_with_its_options(name):
    command = main.commands[name]
    assert re.search(rf"Examples?:\n +tqlite {name} ", command.help)
    assert f"tqlite {name} STORE" in TEXT["cli.md"]
    for option in command.params:
        if isinstance(option, click.Option) and not option.hidden:
            assert max(option.opts, key=len) in TEXT["cli.md"]


def public_members():
    """Each public name, and each member that a public class of ours defines."""
    for name in dir(tqlite):
        yield name, getattr(tqlite, name)
        for kind in getattr(getattr(tqlite, name), "__mro__", ()):
            members = vars(kind).items() if kind.__module__.startswith("tqlite") else ()
            for own, member in members:
                is_code = inspect.isroutine(member) or isinstance(member, property)
                if is_code and not own.startswith("_") and own not in vars(dict):
                    yield f"{name}.{own}", getattr(getattr(tqlite, name), own)


def test_every_public_name_is_in_the_docs():
    code = re.findall(r"```.*?```|`[^`]+`", "".join(TEXT.values()), re.DOTALL)
    words = set(re.findall(r"\w+", " ".join(code)))
    short = {name: name.rpartition(".")[2].removeprefix("async_") for name, _ in public_members()}
    assert [name for name, word in short.items() if word not in words] == []


def test_help_has_whole_sentences_for_every_public_name():
    for name, member in public_members():
        text = (inspect.getdoc(member) or "").partition(">>>")[0].strip()
        assert text.endswith("."), name
        assert "docs/" not in text, name


def test_no_docstring_ends_in_mid_sentence():
    for folder in ("tqlite", "cli", "tests", "benchmarks", "examples"):
        for file in (ROOT / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                    first = (ast.get_docstring(node) or ".").partition("\n\n")[0]
                    assert first.endswith((".", ":", "?")), (file, first)


def test_the_keywords_in_the_docs_are_those_of_the_store():
    calls = re.findall(r"\| `(?:store\.)?(\w+)\(([^`]*)\)`", "".join(TEXT.values()))
    calls = [(name, arguments) for name, arguments in calls if hasattr(tqlite.Store, name)]
    assert len(calls) > 15
    for name, arguments in calls:
        documented = set(re.findall(r"(?:^|, )(\w+)", arguments))
        assert documented <= set(inspect.signature(getattr(tqlite.Store, name)).parameters), name


def test_links_lead_somewhere():
    for name, page in PAGES.items():
        for target in re.findall(r"\]\(([^)#:]+)[)#]", TEXT[name]):
            assert (page.parent / target).exists(), (name, target)
