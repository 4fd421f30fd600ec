"""Telling child processes that live on, such as a pool's, that their parent has changed stores."""

import multiprocessing
import os
import select


class Switch:
    """Made when a process opens a store of its own choice, and inherited by its descendants."""

    def __init__(self, path: str) -> None:
        self.path, self._owner = path, os.getpid()
        self._reader, self._writer = multiprocessing.Pipe(duplex=False)

    @property
    def is_inherited(self) -> bool:
        return self._owner != os.getpid()

    def announce(self) -> None:
        """Nobody takes the message out of the pipe, so every descendant sees it."""
        self._writer.send_bytes(b"")

    def was_announced(self) -> bool:
        pipe = select.poll()  # `Connection.poll` would take ten times as long, in every call.
        pipe.register(self._reader, select.POLLIN)
        return bool(pipe.poll(0))
