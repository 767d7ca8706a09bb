"""The manual's examples are run, page by page, in a scratch folder that sees testdata/ and examples/.

- A block with `>>>` prompts is a doctest. The blocks of a page share their variables, and JAX has 8 devices.
- In a `console` block, each `$` command that calls one of our programs is run. Output that is shown must match, with
  `...` for anything; the command must succeed unless that output has an error.
- `<!-- file: NAME -->` before a block saves it under that name, and `<!-- not run -->` skips it.
"""

import doctest
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import option_table
import pytest

ROOT = Path(__file__).parent.parent
PAGES = [
    page for page in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))] if page.exists()
]
BLOCK = re.compile(r"^(?:<!-- (?P<note>[^\n]*?) -->\n+)?```(?P<language>\w*)\n(?P<body>.*?)^```$", re.M | re.S)
COMMAND = re.compile(r"^\$ (?P<command>(?:.*\\\n)*.*)\n(?P<output>(?:(?!\$ ).*\n)*)", re.M)
OURS = re.compile(r"(?:^|\| *)shardpass-\w+ ")
LOOSELY = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def blocks(page):
    return [block for block in BLOCK.finditer(page.read_text()) if block["note"] != "not run"]


def commands(page):
    shown = (
        each for block in blocks(page) if block["language"] == "console" for each in COMMAND.finditer(block["body"])
    )
    return [(each["command"], each["output"]) for each in shown if OURS.search(each["command"])]


def session(page):
    return "\n".join(block["body"] for block in blocks(page) if re.search(r"^>>> ", block["body"], re.M))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def shell(command, page, folder):
    for name in ("testdata", "examples"):
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(ROOT / name)
    for block in blocks(page):
        if (block["note"] or "").startswith("file: "):
            (folder / block["note"].removeprefix("file: ")).write_text(block["body"])
    environment = {
        **os.environ,
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
        "JAX_PLATFORMS": "cpu",
        "XLA_FLAGS": "--xla_force_host_platform_device_count=8",
    }
    return subprocess.run(
        command,
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.mark.parametrize("page", [page for page in PAGES if session(page)], ids=lambda page: page.name)
def test_python_examples(page, tmp_path):
    (tmp_path / "session.txt").write_text(session(page))
    doctest_run = [sys.executable, "-m", "doctest", "-o", "ELLIPSIS", "-o", "NORMALIZE_WHITESPACE", "session.txt"]
    run = shell(doctest_run, page, tmp_path)
    assert run.returncode == 0, run.stdout


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_console_examples(page, tmp_path):
    for command, shown in commands(page):
        run = shell(["bash", "-o", "pipefail", "-c", command], page, tmp_path)
        report = f"$ {command}\n{run.stdout}"
        assert (run.returncode != 0) == bool(re.search("error:|^FAIL", shown)), report
        assert not shown.strip() or doctest.OutputChecker().check_output(shown, run.stdout, LOOSELY), report


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`]*`", "", BLOCK.sub("", page.read_text()))
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_paths_exist(page):
    paths = re.findall(r"`((?:shardpass|passes|tools|tests|lit_tests|testdata|examples)/[\w./]*)`", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_table_of_options_is_current():
    assert option_table.PAGE.read_text() == option_table.page(), "run python tools/option_table.py"


def test_the_architecture_page_names_every_folder_and_module_and_no_other():
    present = {path.name for path in ROOT.glob("shardpass/*.py")}
    present |= {f"{path.parent.name}/" for path in ROOT.glob("shardpass/*/__init__.py")}
    table = (ROOT / "docs" / "architecture.md").read_text().partition("| In `shardpass/` |")[2].partition("\n\n")[0]
    assert {name for row in table.splitlines()[2:] for name in re.findall(r"`(.*?)`", row.split("|")[1])} == present
