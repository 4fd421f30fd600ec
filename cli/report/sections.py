"""What the page knows of one partition as soon as it opens. Groups are unpacked when shown."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import display, terminal
from . import curves, picking, pictures, roles, values
from .contents import MOST_ROLLOUTS, Contents, Filler
from .curves import Axis
from .inventory import Inventory, Source
from .roles import Asked
from .survey import Groups, Survey

# Of a whole page, so each partition has its share.
_MOST_STEPS, _MOST_LISTED_GROUPS, _MOST_FIELDS = 5000, 60_000, 2000


class Section:
    def __init__(self, source: Source, asked: Asked, partitions: int) -> None:
        self._source, self._partitions = source, partitions
        self._inventory = inventory = Inventory.of(source)
        self._roles = roles.find(source, inventory, asked)
        self._survey = Survey(source, self._roles, needs_fields=bool(inventory.fields))
        self._groups = Groups(self._survey, self._roles)
        self._axis = Axis(self._survey, _MOST_STEPS // partitions)

    def __len__(self) -> int:
        return len(self._survey)

    def as_json(self, contents: Contents, top: int) -> dict[str, Any]:
        survey, groups, named, axis = self._survey, self._groups, self._roles, self._axis
        filler = Filler(contents, self._source, named, survey)
        filler.fill(groups, picking.in_order(groups, axis, top))
        listed_groups, history_stride = self._listed_groups(filler.chunk_of_group)
        has_steps = any(cell.step is not None for cell in survey.cells)
        fields = list(self._inventory.fields.items())[: _MOST_FIELDS // self._partitions]
        return {
            "name": display.shortened(self._source.partition, 200),
            "samples": len(survey),
            "included": filler.samples,
            "step": named.by[0].title if has_steps else None,
            "score": named.score and named.score.title,
            "grouped": len(groups) < len(survey) or bool(named.score and named.prompt_fields),
            "cells": axis.as_json(groups),
            "curves": list(curves.by_step(survey, groups, named, axis)) if has_steps else [],
            "distributions": list(curves.distributions(survey, named)),
            "fields": [[".".join(p), each.type.dtype, each.samples] for p, each in fields],
            "groups": listed_groups,
            "prompt_fields": named.prompt_fields,
            "response_fields": named.response_fields,
            "quiet": filler.quiet,
            "colours": list(filler.colours),
            "notes": list(self._notes(filler, contents, history_stride)),
        }

    def _listed_groups(self, chunk_of_group: dict[int, int]) -> tuple[dict[str, Any], int]:
        """By column: those on the page, and the figures of other groups of their prompts. Of those
        it has one in so many."""
        groups, included = self._groups, np.array(list(chunk_of_group), int)
        cells = self._axis.places[groups.cell]
        is_related = np.isin(groups.prompt, groups.prompt[included]) & (cells >= 0)
        related = np.flatnonzero(is_related)
        stride = 1 + len(related) * self._partitions // _MOST_LISTED_GROUPS
        listed = np.union1d(included, related[::stride])
        figures = ("mean", "spread", "best", "worst", "change", "length", "faults")
        columns = {
            "chunk": list(map(chunk_of_group.get, listed.tolist())),
            "cell": cells[listed].tolist(),
            "prompt": groups.prompt[listed].tolist(),
            "size": groups.size[listed].tolist(),
            **{name: curves.rounded(getattr(groups, name)[listed]) for name in figures},
        }
        return columns, stride

    def _notes(self, filler: Filler, contents: Contents, history_stride: int) -> Iterator[str]:
        """What the page leaves out."""
        inventory = self._inventory
        if filler.samples < len(self):
            yield (
                f"The charts are of all {len(self):,} samples, but only {filler.samples:,} are in "
                "this page: the extremes, and an even share of the others. For more of some, run "
                "tqlite report again with --where."
            )
        if self._axis.stride > 1:
            yield f"Only one step in {self._axis.stride:,} is shown."
        if history_stride > 1:
            yield f"A prompt's curve has only one in {history_stride:,} of its groups."
        if inventory.fields and inventory.without_fields:
            bare = terminal.counted(inventory.without_fields, "sample")
            yield f"It leaves out {bare} without fields, such as a trainer's marks for prompts."
        if self._groups.size.max() > MOST_ROLLOUTS:
            yield f"Of a group, only the first {MOST_ROLLOUTS} rollouts are shown."
        if names := self._roles.not_measured:
            listed = display.shortened(", ".join(names), 400)
            yield f"These have no chart, and were not searched for NaN: {listed}."
        if filler.has_bare_ids:
            yield "Tokens are shown as ids. For their text, pass --tokenizer."
        if contents.pictures.lacks_pillow:
            yield "Images are not shown. For them, install tqlite with its extra [report]."
        yield (
            f"Texts are cut at {values.MOST_CHARACTERS:,} characters, rows of tokens at "
            f"{values.MOST_TOKENS:,}, and lists and a sample's fields at {values.MOST_ITEMS}. "
            f"Images are at most {pictures.SIDE} pixels wide and high. The numbers that colour "
            "tokens have three digits, and other tensors are summarised."
        )
