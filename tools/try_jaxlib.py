"""Run the tests against a given jaxlib, or the newest, in an environment of its own.

python tools/try_jaxlib.py                       # the newest release, on a Python that is found or installed for it
python tools/try_jaxlib.py --python python3.13   # on this Python
python tools/try_jaxlib.py 0.10.2 -- -k source   # what follows `--` goes to pytest
"""

from __future__ import annotations

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FALLBACK_PYTHON = "3.13"


def output_of(*command: str | Path) -> str:
    """Empty if the command is missing or fails, as a shim of pyenv does for a version that is not selected."""
    if not shutil.which(command[0]):
        return ""
    done = subprocess.run(command, capture_output=True, text=True)
    return "" if done.returncode else done.stdout.strip()


def newest_release() -> str:
    """Asked for by name, because on a Python that is too old pip would quietly settle for an older one."""
    listing = output_of(sys.executable, "-m", "pip", "index", "versions", "--ignore-requires-python", "jax")
    found = re.match(r"jax \((.+)\)", listing)
    return found[1] if found else sys.exit("pip cannot list the releases of jax")


def interpreters(scratch: Path) -> Iterator[str]:
    """Those on the path and pyenv's, newest first and none older than this one. Then one from conda-forge."""
    folders = list(map(Path, os.get_exec_path()))
    if pyenv := output_of("pyenv", "root") or os.environ.get("PYENV_ROOT"):
        folders += sorted(Path(pyenv).glob("versions/*/bin"), reverse=True)
    for minor in range(sys.version_info.minor + 6, sys.version_info.minor - 1, -1):
        paths = (folder / f"python3.{minor}" for folder in folders)
        if working := next((path for path in paths if output_of(path, "--version")), None):
            yield str(working)
    if manager := next(filter(shutil.which, ("micromamba", "mamba", "conda")), None):
        channel = ["--override-channels", "--channel", "conda-forge"]
        create = [manager, "create", "--quiet", "--yes", "--prefix", str(scratch), *channel]
        if not subprocess.call([*create, f"python={FALLBACK_PYTHON}"]):
            yield str(scratch / "bin" / "python")


def install(interpreter: str, environment: Path, version: str) -> bool:
    print(f"installing jax {version} on {interpreter}", flush=True)
    packages = [f"jax=={version}", f"jaxlib=={version}", "--editable", f"{ROOT}[test]"]
    steps = (
        [interpreter, "-m", "venv", "--clear", str(environment)],
        [str(environment / "bin" / "python"), "-m", "pip", "install", "--quiet", "--no-compile", *packages],
        [str(environment / "bin" / "python"), str(ROOT / "tools" / "precompile.py")],
    )
    return not any(map(subprocess.call, steps))


def main(argv: list[str]) -> int:
    cut = argv.index("--") if "--" in argv else len(argv)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("version", nargs="?", help="of jax and jaxlib (default: the newest)")
    parser.add_argument("--python", help="the interpreter (default: the newest on which that version installs)")
    arguments = parser.parse_args(argv[:cut])
    if arguments.python and not shutil.which(arguments.python):
        parser.error(f"there is no interpreter {arguments.python}")
    version = arguments.version or newest_release()

    with tempfile.TemporaryDirectory() as scratch:
        environment = Path(scratch, "environment")
        candidates = [arguments.python] if arguments.python else interpreters(Path(scratch, "python"))
        if not any(install(candidate, environment, version) for candidate in candidates):
            sys.exit(f"jax {version} installs on no Python that was tried; give a newer one with --python")
        path = os.pathsep.join([str(environment / "bin"), *os.get_exec_path()])
        tests = [str(environment / "bin" / "python"), "-m", "pytest", "--numprocesses", "auto", *argv[cut + 1 :]]
        return subprocess.call(tests, cwd=ROOT, env={**os.environ, "PATH": path})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
