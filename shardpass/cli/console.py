"""Standard error: messages, the time of each step, and on a terminal a progress line for a long run."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

_ERASE_LINE = "\r\x1b[K"


class Console:
    """Use it in a `with`, which leaves the terminal clean."""

    def __init__(self, stream: TextIO, *, quiet_seconds: float = 2.0, refresh_seconds: float = 0.25) -> None:
        self._stream = stream
        self._quiet_seconds, self._refresh_seconds = quiet_seconds, refresh_seconds
        self._started = time.perf_counter()
        self._seconds: dict[str, float] = {}
        self._step: str | None = None
        self._showing = False
        self._lock = threading.Lock()
        self._done = threading.Event()

    def __enter__(self) -> Console:
        if self._stream.isatty():
            threading.Thread(target=self._show_progress, daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()

    def say(self, message: object) -> None:
        with self._lock:
            self._erase()
            print(message, file=self._stream, flush=True)

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        """Time a step, and name it in the progress line. Steps do not nest."""
        self._step, started = name, time.perf_counter()
        try:
            yield
        finally:
            self._seconds[name] = self._seconds.get(name, 0) + time.perf_counter() - started
            with self._lock:
                self._step = None
                self._erase()

    def timing(self) -> str:
        total = sum(self._seconds.values())
        rows = [*self._seconds.items(), ("total", total)]
        lines = [f"{seconds:8.4f} {seconds / (total or 1):6.1%}  {name}" for name, seconds in rows]
        return "\n".join([" seconds  share  step", *lines])

    def _show_progress(self) -> None:
        delay = self._quiet_seconds
        while not self._done.wait(delay):
            delay = self._refresh_seconds
            with self._lock:
                if self._step:
                    self._stream.write(f"{_ERASE_LINE}{self._step}... {time.perf_counter() - self._started:.0f} s")
                    self._stream.flush()
                    self._showing = True

    def _erase(self) -> None:
        if self._showing:
            self._stream.write(_ERASE_LINE)
            self._stream.flush()
            self._showing = False
