"""The HTML file. It loads nothing, runs only its own script, and has stored text only packed."""

import base64
import hashlib
import importlib.resources
import os
import string
from collections.abc import Sequence
from typing import Any

import click

from .contents import Contents, packed
from .inventory import Source
from .roles import Asked
from .sections import Section

MOST_PARTITIONS = 20
_SCRIPTS = ("elements.js", "charts.js", "values.js", "groups.js", "browser.js", "main.js")


def _viewer_file(name: str) -> str:
    return (importlib.resources.files(__package__) / "viewer" / name).read_text("utf-8")


def _permission(text: str) -> str:
    """As a content security policy names an inline script or style."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def render(
    sources: Sequence[Source], asked: Asked, contents: Contents, top: int, notes: list[str]
) -> str:
    chosen = sources[:MOST_PARTITIONS]
    if len(sources) > len(chosen):
        notes = [*notes, f"It has only {len(chosen)} of the {len(sources):,} partitions."]
    sections = {source.partition: Section(source, asked, len(chosen)) for source in chosen}
    smallest_first = sorted(filter(sections.__getitem__, sections), key=lambda n: len(sections[n]))
    if not smallest_first:
        raise click.ClickException("there are no samples to report on")
    described: dict[str, Any] = {}
    for at, name in enumerate(smallest_first):  # What a small one leaves goes to the larger ones.
        contents.allow_share(len(smallest_first) - at)
        described[name] = sections[name].as_json(contents, top)
    index = {
        "title": os.path.basename(sources[0].store.path),
        "where": sources[0].where,
        "notes": notes,
        "sections": [described[name] for name in sections if name in described],
    }
    script, style = "\n".join(map(_viewer_file, _SCRIPTS)), _viewer_file("style.css")
    return string.Template(_viewer_file("page.html")).substitute(
        script=script,
        script_permission=_permission(script),
        style=style,
        style_permission=_permission(style),
        index=packed(index),
        chunks="\n".join(contents.chunks),
        pictures="\n".join(contents.pictures.urls),
    )
