"""Calls functions in a child process, so that a native abort or a hang becomes an exception."""

from __future__ import annotations

import atexit
import contextlib
import importlib
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import IO, Any

from shardpass.errors import ShardpassError

_BOOT = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_TICK_SECONDS = 1  # how long a watching thread sleeps at most


class WorkerLostError(Exception):
    """The child died or ran out of time. `stage` is the last one that it announced."""

    def __init__(self, cause: str, stage: str) -> None:
        super().__init__(cause)
        self.cause, self.stage = cause, stage


class Worker:
    """A child process that is started on demand, kept between calls, and ends with its parent.

    Threads take turns, and a forked process starts a child of its own. The child has `defaults` in its environment.
    """

    def __init__(self, **defaults: str) -> None:
        self._defaults = defaults
        self.turn = threading.RLock()  # hold it to make several calls with no other thread's between them
        self._child: _Child | None = None
        with _NO_FORK:
            _WORKERS.add(self)

    def start(self) -> bool:
        """Lets the child load while the caller does something else. Says whether it is a new one."""
        with self.turn:
            if self._child is not None and self._child.process.poll() is None:
                return False
            self.stop()
            with _NO_FORK:
                self._child = _Child(self._defaults)
            return True

    def call(self, function: str, *arguments: object, timeout: float | None = None) -> Any:
        """The value of `module:name` in the child. It is also passed `announce`, to say what it is about to do."""
        with self.turn:
            self.start()
            assert self._child is not None
            try:
                raised, value = self._child.exchange((function, arguments), timeout)
            except BaseException:
                self.stop()
                raise
        if raised:
            raise value
        return value

    def stop(self) -> None:
        with self.turn:
            if self._child is not None:
                self._child.close()
            self._child = None


_WORKERS: weakref.WeakSet[Worker] = weakref.WeakSet()
_NO_FORK = threading.RLock()  # a fork amid a start would hold the child's ends of the pipes open, and hide its death


@atexit.register
def _stop_all() -> None:
    for worker in list(_WORKERS):
        if child := worker._child:
            child.process.kill()  # a daemon thread may be waiting for it, and so hold the turn
        worker.stop()


def _disown_all() -> None:
    """In a forked process the children are another's, and the threads that held their turns are gone."""
    _NO_FORK.release()
    for worker in _WORKERS:
        if worker._child is not None:
            worker._child.disown()
        worker.turn, worker._child = threading.RLock(), None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_NO_FORK.acquire, after_in_parent=_NO_FORK.release, after_in_child=_disown_all)


class _Alarm:
    """Rings if a block outlasts its time. To start a thread takes longer than a small call, so a burst shares one."""

    def __init__(self, ring: Callable[[], object]) -> None:
        self.rang = False
        self._ring, self._lock = ring, threading.Lock()
        self._deadline, self._watched = math.inf, False

    @contextlib.contextmanager
    def after(self, seconds: float | None) -> Iterator[None]:
        try:
            with self._lock:
                self._deadline = math.inf if seconds is None else time.monotonic() + seconds
                if seconds is not None and not self._watched:
                    threading.Thread(target=self._watch, daemon=True).start()
                    self._watched = True
            yield
        finally:
            self._deadline = math.inf

    def _watch(self) -> None:
        while True:
            time.sleep(min(max(self._deadline - time.monotonic(), 0), _TICK_SECONDS))
            with self._lock:
                if time.monotonic() >= self._deadline:
                    self.rang, self._deadline = True, math.inf
                    self._ring()
                if self._deadline == math.inf:
                    self._watched = False
                    return


class _Child:
    def __init__(self, defaults: dict[str, str]) -> None:
        self.log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (lives as long as the process)
        # The caller's XLA flags are meant for its own devices and compiler.
        environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
        self.process = subprocess.Popen(
            [sys.executable or "", "-c", _BOOT, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env=defaults | environment | {"TF_CPP_MIN_LOG_LEVEL": "2", "OPENBLAS_NUM_THREADS": "1"},
        )
        self.alarm = _Alarm(self.process.kill)

    def exchange(self, request: object, timeout: float | None) -> tuple[bool, Any]:
        assert self.process.stdin is not None and self.process.stdout is not None
        stage = ""
        with self.alarm.after(timeout):
            try:
                _send(self.process.stdin, request)
                while isinstance(reply := pickle.load(self.process.stdout), str):
                    stage = reply
                self.log.truncate(self.log.seek(0))
                return reply[0], reply[1]
            except (EOFError, OSError, pickle.UnpicklingError):
                cause = f"no answer after {timeout:g} s" if self.alarm.rang else self._last_words()
                raise WorkerLostError(cause, stage) from None

    def _last_words(self) -> str:
        status = self.process.wait()
        self.log.seek(0)
        lines = self.log.read().decode(errors="replace").strip().splitlines()
        fatal = [line.partition("] ")[2] for line in lines if line[:1] == "F" and line[1:5].isdigit()]
        return ": ".join([f"the process ended with status {status}", *(fatal[:1] or lines[-1:])])

    def close(self) -> None:
        self.process.kill()
        with contextlib.suppress(OSError), self.log, self.process:
            pass

    def disown(self) -> None:
        """Closes beneath the buffers, which may be locked, or hold half a request that must not be sent twice."""
        pipe: Any
        for pipe in (self.process.stdin, self.process.stdout):
            pipe.raw.close()
        self.log.close()
        self.process.returncode = 0  # it is not this process's to wait for


def _send(pipe: IO[bytes], message: object) -> None:
    """Nothing is sent unless all of it pickles. Large bytes stay as they are, where `dumps` would copy them."""
    pieces: list[bytes] = []
    pickle.dump(message, SimpleNamespace(write=pieces.append))
    pipe.writelines(pieces)
    pipe.flush()


def serve() -> None:
    """The child's loop. Native code prints to standard output, so the replies use a copy of it."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which may choose to go on
    threading.Thread(target=_follow, args=(os.getppid(),), daemon=True).start()
    while True:
        try:
            path, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            os._exit(0)
        try:
            module, _, name = path.partition(":")
            function: Callable[..., object] = getattr(importlib.import_module(module), name)
            _send(replies, (False, function(*arguments, announce=lambda stage: _send(replies, stage))))
        except ShardpassError as error:
            _send(replies, (True, error))
        except Exception:
            _send(replies, (True, RuntimeError(f"in the child process:\n{traceback.format_exc()}")))
        del arguments  # they may be large, and the next call far off


def _follow(parent: int) -> None:
    """Ends a child that is still busy when its parent has gone."""
    while os.getppid() == parent:
        threading.Event().wait(1)
    os._exit(1)
