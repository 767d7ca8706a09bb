"""The flags that follow from the options' declarations, for every command that takes them."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

from shardpass.option_syntax import parse_setting
from shardpass.options import DECLARATIONS, Options


def add_flags(parser: argparse.ArgumentParser, *, per_program: bool) -> None:
    """Without `per_program`, only those that suit any program. A flag that is not given sets nothing."""
    chosen = {name: each for name, each in DECLARATIONS.items() if per_program or not each.per_program}
    sections = {title: parser.add_argument_group(title) for title in dict.fromkeys(e.section for e in chosen.values())}
    for name, declared in chosen.items():
        (flag, _, metavar), meaning = declared.flag.partition(" "), declared.meaning.split(" In Python")[0]
        settings: dict[str, Any] = {"action": "store_true"}
        if declared.parse:
            action = "append" if declared.keyed else "store"
            settings = {"action": action, "metavar": metavar, "type": keeping_messages(declared.parse)}
            settings["choices"], meaning = declared.choices, meaning + " Repeatable." * declared.keyed
        elif getattr(Options(), name):
            settings, meaning = {"action": "store_false"}, f"Turn off: {meaning[0].lower()}{meaning[1:]}"
        add = sections[declared.section].add_argument
        add(flag, dest=name, default=argparse.SUPPRESS, help=meaning.replace("`", ""), **settings)


def add_plugin_options(parser: argparse._ActionsContainer) -> None:
    meaning = "create the plugin's client with this option; repeatable"
    convert = keeping_messages(parse_setting)
    parser.add_argument("--plugin-option", action="append", default=[], metavar="KEY=VALUE", type=convert, help=meaning)


def given_options(flags: argparse.Namespace) -> dict[str, Any]:
    given = {name: value for name, value in vars(flags).items() if name in DECLARATIONS}
    return {name: dict(value) if DECLARATIONS[name].keyed else value for name, value in given.items()}


def keeping_messages(convert: Callable[[str], object]) -> Callable[[str], object]:
    def converted(text: str) -> object:
        try:
            return convert(text)
        except ValueError as failure:  # argparse would replace the message with "invalid value"
            raise argparse.ArgumentTypeError(str(failure)) from None

    return converted
