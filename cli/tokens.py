"""Token ids as text."""

import itertools
import os
from typing import Any

import click
import numpy as np

from .options import require

_NOT_TOKENS = ("mask", "position", "type_id", "length", "index")
_PART_OF_A_CHARACTER = "\ufffd"
_MOST_TOKENS_A_CHARACTER = 8


def may_be_ids(name: str) -> bool:
    return not any(word in name for word in _NOT_TOKENS)


class Tokenizer:
    """That of a Hugging Face model, of a folder, or in a file."""

    def __init__(self, name: str) -> None:
        loader = require("tokenizers", "tokenizer").Tokenizer
        file = os.path.join(name, "tokenizer.json") if os.path.isdir(name) else name
        is_local = os.path.exists(name)
        try:
            loaded = loader.from_file(file) if is_local else loader.from_pretrained(name)
            # From tokenizers 1.0 on, only a compiled one decodes. transformers needs an older one.
            self._loaded = loaded.compile() if hasattr(loaded, "compile") else loaded
            self._known = range(self._loaded.get_vocab_size())
        except Exception as error:  # The library raises bare Exceptions.
            raise click.ClickException(f"cannot load the tokenizer {name!r}: {error}") from None
        self._pieces: dict[int, str] = {}
        # Decoders drop the space before a first word, so a piece is decoded after another token.
        self._anchor = self._loaded.token_to_id("a") or 0
        self._anchor_text = self._loaded.decode([self._anchor], False)

    def text(self, name: str, value: Any) -> str | None:
        """Of a field that holds token ids, and None for any other."""
        ids = value.tolist() if isinstance(value, np.ndarray) else value
        if not (type(ids) is list and set(map(type, ids)) == {int} and may_be_ids(name)):
            return None
        runs = itertools.groupby(ids, self._known.__contains__)  # Labels are padded with -100.
        return "".join(
            self._loaded.decode(list(run), False) if valid else f"<{len(list(run))} not tokens>"
            for valid, run in runs
        )

    def pieces(self, ids: list[int]) -> list[str]:
        """A text for each token. Where several make up a character, the last of them has it."""
        self._pieces.update({id: self._piece([id]) for id in set(ids).difference(self._pieces)})
        pieces = list(map(self._pieces.__getitem__, ids))
        pending: list[int] = []
        for at in [at for at, piece in enumerate(pieces) if _PART_OF_A_CHARACTER in piece]:
            pending.append(ids[at])
            text = self._piece(pending)
            is_open = text.endswith(_PART_OF_A_CHARACTER)
            goes_on = _PART_OF_A_CHARACTER in "".join(pieces[at + 1 : at + 2])
            if is_open and goes_on and len(pending) < _MOST_TOKENS_A_CHARACTER:
                pieces[at] = ""
            else:
                pieces[at], pending = text, []
        return pieces

    def _piece(self, ids: list[int]) -> str:
        if ids[-1] not in self._known:
            return f"<{ids[-1]}>"
        text: str = self._loaded.decode([self._anchor, *ids], False)
        return text.removeprefix(self._anchor_text)
