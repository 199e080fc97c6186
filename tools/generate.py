"""Writes what follows from the parser and the settings into the man pages, the completion and the docs.

    .venv/bin/python tools/generate.py [--check]

Each file is written by hand, but for the block between its two markers.
"""

import argparse
import os
import re
import sys
from pathlib import Path

from argparse_manpage.manpage import Manpage

from shardguard.commands.parser import parser
from shardguard.settings import DECLARED

CHECKOUT = Path(__file__).resolve().parent.parent
# compgen's option for a flag's value, by its metavar.
COMPLETED = {"FILE": "-f", "PROGRAM": "-f", "DIR": "-d", "USER": "-u"}


def commands(top):
    (choice,) = (action for action in top._actions if isinstance(action, argparse._SubParsersAction))
    return choice


def bold_code(text):
    return re.sub(r"`(.*?)`", r"\\fB\1\\fR", text)


def man_commands():
    os.environ["COLUMNS"] = "10000"  # man does the wrapping, which differs between Pythons
    top = parser()
    top.epilog = None
    commands(top)._choices_actions.clear()  # each description starts with the same words
    page = str(Manpage(top, format="single-commands-section"))
    section = re.sub(r"\n\n+(?=\.)", "\n", page[page.index(".SS") :])
    return bold_code(re.sub(r"\n\n+", "\n.PP\n", section))


def man_settings():
    entries = (f".TP\n.B {key}={each.default}\n{bold_code(each.help)}\n" for key, each in DECLARED.items())
    return "".join(entries).replace("-", r"\-")


def settings_table():
    rows = [
        f"| `{key}` | {each.default and f'`{each.default}` '}| {each.help} |"
        for key, each in DECLARED.items()
    ]
    return "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *rows, ""])


def completions():
    """The arms of a `case` on COMMAND:WORD_BEFORE. shtab's script would not complete after `--flag=`."""
    choices = commands(parser()).choices
    arms = {":*": f'-W "{" ".join(choices)} --version --help"'}
    for name, command in choices.items():
        flags = {action.option_strings[-1]: action for action in command._actions if action.option_strings}
        for flag, action in flags.items():
            words = [f"{key}=" for key in DECLARED] if flag == "--settings" else action.choices
            if action.nargs is None:
                arms[f"{name}:{flag}"] = (
                    f'-W "{" ".join(words)}"' if words else COMPLETED.get(action.metavar, "")
                )
        arms[f"{name}:*"] = f'-W "{" ".join(flags)}"'
    return "".join(f"\t{pattern}) offer=({offer}) ;;\n" for pattern, offer in arms.items())


def blocks():
    """Each file, with the name of its block and the function that gives the block's text."""
    yield CHECKOUT / "packaging/man/shardguard.1", "commands", man_commands
    yield CHECKOUT / "packaging/man/spank_shardguard.8", "settings", man_settings
    yield CHECKOUT / "packaging/shardguard.bash", "arms", completions
    for page in (CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))):
        if "settings: written by" in page.read_text():
            yield page, "settings", settings_table


def main():
    stale = []
    for path, name, write in blocks():
        text = path.read_text()
        block = re.search(rf"{name}: written by tools/generate\.py.*\n((?:.*\n)*?).*end of {name}", text)
        if not block:
            sys.exit(f"{path} has lost a marker of its block of {name}")
        if block[1] != write():
            stale.append(str(path.relative_to(CHECKOUT)))
            if "--check" not in sys.argv:
                path.write_text(text[: block.start(1)] + write() + text[block.end(1) :])
    if stale and "--check" in sys.argv:
        sys.exit(f"out of date: {' '.join(stale)}; run .venv/bin/python tools/generate.py")


if __name__ == "__main__":
    main()
