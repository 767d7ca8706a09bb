"""Byte-compile what hundreds of the tests' processes import. pip would compile every package, on one core."""

import compileall
import re
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

if __name__ == "__main__":
    for folder in (sysconfig.get_path("purelib"), *(ROOT / name for name in ("shardpass", "passes", "tools"))):
        compileall.compile_dir(folder, rx=re.compile(r"[/\\](tests|mypy|pip)[/\\]"), quiet=2, workers=0)
