"""`filecheck` in RUN lines: the Python package of that name, plus LLVM's --implicit-check-not, which it lacks."""

import argparse
import re
import sys

from filecheck.compiler import compile_uops
from filecheck.finput import FInput
from filecheck.matcher import Matcher
from filecheck.options import parse_argv_options
from filecheck.parser import Parser


class RecordingMatcher(Matcher):
    """Remembers which parts of the input the directives matched."""

    def __post_init__(self):
        super().__post_init__()
        self.spans = []

    def capture_results(self, match, capture, op):
        self.spans.append(match.span())
        super().capture_results(match, capture, op)

    def check_label(self, op):
        pattern, _ = compile_uops(op, {}, self.opts)
        self.spans += [match.span() for match in pattern.finditer(self.file.content)]
        super().check_label(op)


def main():
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--implicit-check-not", action="append", default=[])
    ours, theirs = parser.parse_known_args()
    options = parse_argv_options(["filecheck", *theirs])
    matcher = RecordingMatcher(options, FInput.from_opts(options), Parser.from_opts(options))
    if status := matcher.run():
        return status
    text = matcher.file.content
    for banned in ours.implicit_check_not:
        parts = re.split(r"\{\{(.*?)\}\}", banned)
        pattern = "".join(f"(?:{part})" if index % 2 else re.escape(part) for index, part in enumerate(parts))
        for found in re.finditer(pattern, text):
            if not any(start < found.end() and found.start() < end for start, end in matcher.spans):
                number = text.count("\n", 0, found.start())
                line = text.split("\n")[number].strip()
                return (
                    f"{options.match_filename}: error: '{banned}' is excluded, but input line {number + 1} is: {line}"
                )
    return 0


if __name__ == "__main__":
    sys.exit(main())
