"""Calls functions in a child process, so that a native abort or a hang becomes an exception."""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from typing import IO, Any

from shardpass.errors import ShardpassError

_BOOT = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class WorkerLostError(Exception):
    """The child died or ran out of time. `stage` is the last one that it announced."""

    def __init__(self, cause: str, stage: str) -> None:
        super().__init__(cause)
        self.cause, self.stage = cause, stage


class Worker:
    """A child process that is started on demand, kept between calls, and ends with its parent."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._child: _Child | None = None

    def start(self) -> None:
        """Lets the child load while the caller does something else."""
        with self._lock:
            if self._child is None or self._child.parent != os.getpid() or self._child.process.poll() is not None:
                self._child = _Child()

    def call(self, function: str, *arguments: object, timeout: float | None = None) -> Any:
        """The value of `module:name` in the child. It is also passed `announce`, to say what it is about to do."""
        with self._lock:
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
        with self._lock:
            if self._child is not None and self._child.parent == os.getpid():
                self._child.close()
            self._child = None


class _Child:
    def __init__(self) -> None:
        self.parent = os.getpid()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the process)
        # The caller's XLA flags are meant for its own devices and compiler.
        environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
        self.process = subprocess.Popen(
            [sys.executable, "-c", _BOOT, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env=environment | {"TF_CPP_MIN_LOG_LEVEL": "2", "OPENBLAS_NUM_THREADS": "1"},
        )

    def exchange(self, request: object, timeout: float | None) -> tuple[bool, Any]:
        assert self.process.stdin is not None and self.process.stdout is not None
        stage, late, logged = "", threading.Event(), os.fstat(self.log.fileno()).st_size

        def give_up() -> None:
            late.set()
            self.process.kill()

        alarm = threading.Timer(threading.TIMEOUT_MAX if timeout is None else timeout, give_up)
        alarm.daemon = True
        alarm.start()
        try:
            _send(self.process.stdin, request)
            while isinstance(reply := pickle.load(self.process.stdout), str):
                stage = reply
            return reply[0], reply[1]
        except (EOFError, OSError, pickle.UnpicklingError):
            cause = f"no answer after {timeout:g} s" if late.is_set() else self._last_words(logged)
            raise WorkerLostError(cause, stage) from None
        finally:
            alarm.cancel()

    def _last_words(self, start: int) -> str:
        status = self.process.wait()
        self.log.seek(start)
        lines = self.log.read().decode(errors="replace").strip().splitlines()
        fatal = [line.partition("] ")[2] for line in lines if line[:1] == "F" and line[1:5].isdigit()]
        return ": ".join([f"the process ended with status {status}", *(fatal[:1] or lines[-1:])])

    def close(self) -> None:
        self.process.kill()
        with contextlib.suppress(OSError), self.log, self.process:
            pass


def _send(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def serve() -> None:
    """The child's loop. Native code prints to standard output, so the replies use a copy of it."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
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


def _follow(parent: int) -> None:
    """Ends a child that is still busy when its parent has gone."""
    while os.getppid() == parent:
        threading.Event().wait(1)
    os._exit(1)
