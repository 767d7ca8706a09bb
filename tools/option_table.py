"""Writes docs/options.md from the declarations of the options."""

from __future__ import annotations

import json
from pathlib import Path

from shardpass.options import DECLARATIONS, Options

PAGE = Path(__file__).parent.parent / "docs" / "options.md"

_INTRODUCTION = """\
# Options

Each option is a keyword of [`shardpass.partition`](api.md) and a flag of [`shardpass-opt`](cli.md).
`tools/option_table.py` writes this page from `shardpass/options.py`.

A flag without a value turns its option's default around. A SIZE is a number of bytes: `4096`, `1e9`, `30MB` or `16GiB`.
[How decisions are made](decisions.md) describes what they steer, and [PJRT plugins](plugins.md) the forms.
"""


def page() -> str:
    parts = [_INTRODUCTION]
    for section in dict.fromkeys(declared.section for declared in DECLARATIONS.values()):
        rows = "".join(_row(name) for name, declared in DECLARATIONS.items() if declared.section == section)
        parts.append(f"## {section.capitalize()}\n\n| Keyword | Default | Flag | Meaning |\n|---|---|---|---|\n{rows}")
    hosted = ", ".join(f"`{name}`" for name, declared in DECLARATIONS.items() if not declared.per_program)
    beside = ", ".join(f"`{declared.flag.split()[0]}`" for declared in DECLARATIONS.values() if declared.any_pipeline)
    parts.append(
        "## Where only some apply\n\n| Place | Takes |\n|---|---|\n"
        f"| `register`, `prepare` and `partitioning` of `shardpass.pjrt`, and `shardpass-pjrt serve` | {hosted} |\n"
        f"| `shardpass-opt` with [passes that are named](cli.md#running-passes) | {beside} |\n"
    )
    return "\n".join(parts)


def _row(name: str) -> str:
    declared, default = DECLARATIONS[name], getattr(Options(), name)
    spelled = json.dumps(default) if isinstance(default, str) else default
    flag = declared.flag.replace("|", "\\|")  # or it would end the cell
    return f"| `{name}` | `{spelled}` | `{flag}`{', repeatable' * declared.keyed} | {declared.meaning} |\n"


if __name__ == "__main__":
    PAGE.write_text(page())
