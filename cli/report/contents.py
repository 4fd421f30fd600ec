"""Adding groups of rollouts to the page, for as long as there is room and it is soon done."""

import base64
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

import tqlite

from .. import display, tokens
from . import values
from .curves import rounded
from .inventory import Source
from .pictures import Pictures
from .roles import Roles
from .survey import Groups, Survey
from .values import Node

MOST_ROLLOUTS = 64  # Of one group.
_SAMPLES_AT_ONCE, _BYTES_AT_ONCE = 256, 64 << 20
_WHOLE_SEQUENCE = "input_ids"

# What a whole page may take. All but the first limit the time that it takes to make.
_LIMITS = {
    "bytes": 20_000_000,
    "samples": 10_000,
    "characters of JSON": 60_000_000,
    "bytes read": 2_000_000_000,
    "pixels": 300_000_000,
}


def packed(value: Any) -> str:
    """Compressed JSON in base64, none of which can be taken for markup."""
    return _packed_text(_as_json(value))


def _as_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def _packed_text(text: str) -> str:
    return base64.b64encode(zlib.compress(text.encode(), 5)).decode()


class Contents:
    """The groups and the pictures of all partitions."""

    def __init__(self, tokenizer: tokens.Tokenizer | None) -> None:
        self.tokenizer, self.pictures, self.chunks = tokenizer, Pictures(), list[str]()
        self._used = dict.fromkeys(_LIMITS, 0.0)
        self._allowed = dict(self._used)

    def allow_share(self, partitions_left: int) -> None:
        for name, used in self._used.items():
            self._allowed[name] = used + (_LIMITS[name] - used) / partitions_left

    @property
    def is_full(self) -> bool:
        return any(used >= self._allowed[name] for name, used in self._used.items())

    def add(self, group: Node, pictures_before: int, bytes_read: float) -> int | None:
        """Its number among the chunks, or None if it does not fit."""
        text = _as_json(group)
        chunk, used = _packed_text(text), self._used
        used["samples"] += len(group["rollouts"])
        used["characters of JSON"] += len(text)
        used["bytes read"] += bytes_read
        used["pixels"] = self.pictures.pixels_decoded
        size = len(chunk) + sum(map(len, self.pictures.urls[pictures_before:]))
        if used["bytes"] + size > self._allowed["bytes"]:
            self.pictures.forget_after(pictures_before)
            if size < self._allowed["bytes"] / 20:  # Or else smaller ones may well fit.
                self._allowed["bytes"] = used["bytes"]
            return None
        used["bytes"] += size
        self.chunks.append(chunk)
        return len(self.chunks) - 1


class Filler:
    """It adds the groups of one partition, and notes what their fields turn out to be."""

    def __init__(self, contents: Contents, source: Source, roles: Roles, survey: Survey) -> None:
        self._contents, self._source, self._roles, self._survey = contents, source, roles, survey
        self._scores, self._lengths = survey.of(roles.score), survey.of(roles.length)
        self._bytes_a_sample = source.bytes_a_sample()
        self._describer = values.Describer(contents.pictures)
        self._first_nodes: dict[str, Node] = {}
        self._telling: set[str] = set()
        self.chunk_of_group: dict[int, int] = {}
        self.colours: dict[str, None] = {}
        self.samples = 0
        self.has_bare_ids = False

    @property
    def quiet(self) -> list[str]:
        """The fields and tags that are always the same, or masks, or copies of another."""
        return sorted(self._first_nodes.keys() - self._telling) if self.samples > 1 else []

    def fill(self, groups: Groups, order: Sequence[int]) -> None:
        at_once = min(_SAMPLES_AT_ONCE, _BYTES_AT_ONCE / self._bytes_a_sample)
        for members in _in_lots(((g, groups.members(g)[:MOST_ROLLOUTS]) for g in order), at_once):
            ids = self._survey.ids[np.concatenate(list(members.values()))].tolist()
            with self._source.by_ids(ids) as scan:
                by_id = {sample.id: sample for sample in scan}
            for group, positions in members.items():
                if self._contents.is_full:
                    return
                self._add(group, {at: by_id.get(self._survey.ids[at]) for at in positions})

    def _add(self, group: int, members: dict[int, Any]) -> None:
        pictures_before = len(self._contents.pictures.urls)
        rollouts = [self._rollout(at, sample) for at, sample in members.items() if sample]
        if not rollouts:
            return
        described = {"shared": self._take_shared(rollouts), "rollouts": rollouts}
        chunk = self._contents.add(described, pictures_before, self._bytes_a_sample * len(rollouts))
        if chunk is not None:
            self.chunk_of_group[group] = chunk
            self.samples += len(rollouts)

    def _take_shared(self, rollouts: list[Node]) -> dict[str, Node]:
        """What all of them have alike is told once, apart from their responses and its colours."""
        first, *others = [rollout["fields"] for rollout in rollouts]
        names = [name for name in first if all(other.get(name) == first[name] for other in others)]
        if not others:
            names = [name for name in names if name in self._roles.prompt_fields]
        by_rollout = {
            *self._roles.response_fields,
            *(name for name in names if "numbers" in first[name]),
        }
        shared = {name: first[name] for name in names if name not in by_rollout}
        for fields in (first, *others):
            for name in shared:
                del fields[name]
        return shared

    def _rollout(self, position: int, sample: tqlite.Sample) -> Node:
        named = {".".join(path): value for path, value in sample.leaves.items()}
        for name, value in sample.tag.items():
            named[f"{name} (tag)" if name in named else str(name)] = value
        leading = [*self._roles.prompt_fields, *self._roles.response_fields]
        names = list(dict.fromkeys([*filter(named.__contains__, leading), *named]))
        fields = self._nodes({name: named[name] for name in names[: values.MOST_ITEMS]})
        for name, node in fields.items():
            says_nothing = "copy of" in node or name.endswith(("mask", "position_ids"))
            if self._first_nodes.setdefault(name, node) != node and not says_nothing:
                self._telling.add(name)
        score, length = rounded(np.array([self._scores[position], self._lengths[position]]))
        has_fault = bool(self._survey.has_fault[position])
        return {
            "key": display.shortened(sample.key, 200),
            "score": score,
            "length": length,
            "fault": has_fault,
            "fields": fields,
        }

    def _nodes(self, named: dict[str, Any]) -> dict[str, Node]:
        vectors = {name: v for name in named if (v := values.vector(named[name])) is not None}
        ids = {name: each for name, each in vectors.items() if self._are_ids(name, each)}
        nodes: dict[str, Node] = {}
        if self._repeats_the_others(ids, vectors):
            nodes[_WHOLE_SEQUENCE] = {"copy of": "the prompt and the response"}
            del ids[_WHOLE_SEQUENCE]
        lengths = set(map(len, ids.values()))
        for name, value in named.items():
            if name in nodes:
                continue
            if name in ids:
                node = values.of_tokens(ids[name], self._contents.tokenizer)
                self.has_bare_ids |= self._contents.tokenizer is None
            elif name in vectors and len(vectors[name]) in lengths:
                node = values.of_numbers(vectors[name])
                self.colours[name] = None
            else:
                node = self._describer.describe(value)
            nodes[name] = _unless_copy(node, nodes)
        return nodes

    def _are_ids(self, name: str, vector: Any) -> bool:
        if vector.dtype.kind not in "iu" or vector.itemsize == 1 or not tokens.may_be_ids(name):
            return False
        is_named = name in (*self._roles.prompt_fields, *self._roles.response_fields)
        return is_named or any(word in name for word in ("ids", "tokens", "labels"))

    def _repeats_the_others(self, ids: dict[str, Any], vectors: dict[str, Any]) -> bool:
        """Whether the whole sequence only joins the prompt and the response, and has no colours."""
        roles, whole = self._roles, ids.get(_WHOLE_SEQUENCE)
        parts = [ids[n] for n in (*roles.prompt_fields, *roles.response_fields) if n in ids]
        if whole is None or not parts or not np.array_equal(np.concatenate(parts), whole):
            return False
        lengths_of_colours = {len(each) for each in vectors.values() if each.dtype.kind == "f"}
        return len(whole) not in lengths_of_colours


def _unless_copy(node: Node, earlier: dict[str, Node]) -> Node:
    if node.keys() == {"brief"} or "numbers" in node:
        return node
    return next(({"copy of": name} for name, other in earlier.items() if other == node), node)


def _in_lots(members: Iterable[tuple[int, Any]], samples: float) -> Iterator[dict[int, Any]]:
    lot, size = dict[int, Any](), 0
    for group, positions in members:
        lot[group], size = positions, size + len(positions)
        if size >= samples:
            yield lot
            lot, size = {}, 0
    if lot:
        yield lot
