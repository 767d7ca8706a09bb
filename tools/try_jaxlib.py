"""Run the tests against a given jaxlib, or the newest, in an environment of its own.

python tools/try_jaxlib.py                       # the newest for the newest Python on the path
python tools/try_jaxlib.py --python python3.13   # newer releases need a newer Python
python tools/try_jaxlib.py 0.10.2 -- -k source   # what follows `--` goes to pytest
"""

from __future__ import annotations

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def newest_python() -> str:
    """The newest Python on the path that is newer than this one, or this one."""
    names = (f"python3.{minor}" for minor in range(sys.version_info.minor + 6, sys.version_info.minor, -1))
    return next(filter(None, map(shutil.which, names)), sys.executable)


def main(argv: list[str]) -> int:
    cut = argv.index("--") if "--" in argv else len(argv)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("version", nargs="?", help="of jax and jaxlib (default: the newest)")
    parser.add_argument("--python", default=newest_python(), help="the interpreter (default: %(default)s)")
    arguments = parser.parse_args(argv[:cut])
    pin = f"=={arguments.version}" if arguments.version else ""
    if not shutil.which(arguments.python):
        parser.error(f"there is no interpreter {arguments.python}")

    with tempfile.TemporaryDirectory() as environment:
        python = str(Path(environment, "bin", "python"))
        steps = [
            [arguments.python, "-m", "venv", environment],
            [python, "-m", "pip", "install", "--quiet", f"jax{pin}", f"jaxlib{pin}", "--editable", f"{ROOT}[test]"],
            [python, "-c", "import sys, jaxlib; print('jaxlib', jaxlib.__version__, 'on Python', sys.version)"],
            [python, "-m", "pytest", "--numprocesses", "auto", *argv[cut + 1 :]],
        ]
        for step in steps:
            if status := subprocess.call(step, cwd=ROOT):
                return status
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
