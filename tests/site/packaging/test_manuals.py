"""The man pages are sound, and the completion works in bash."""

import argparse
import subprocess

import pytest

from shardguard.commands.main import parser
from shardguard.installer.recipe import SOURCES
from shardguard.settings import DECLARED

PAGES = SOURCES / "packaging/man"
(COMMANDS,) = (
    action.choices for action in parser()._actions if isinstance(action, argparse._SubParsersAction)
)
each_command = pytest.mark.parametrize("command", COMMANDS)


def flags(command):
    actions = COMMANDS[command]._actions
    return {flag: action for action in actions for flag in action.option_strings if flag != "-h"}


@pytest.mark.parametrize("page", ["shardguard.1", "spank_shardguard.8"])
def test_a_page_is_sound_roff(page):
    lint = subprocess.run(["mandoc", "-Tlint", "-Wwarning", PAGES / page], capture_output=True, text=True)
    assert [line for line in lint.stdout.splitlines() if "date in the future" not in line] == []


def complete(*words, cwd=None):
    script = """
        . "$0"; COMP_WORDS=(shardguard "$@"); COMP_CWORD=$#
        $(complete -p shardguard | cut -d' ' -f3); printf '%s\\n' "${COMPREPLY[@]}"
    """
    command = ["bash", "-c", script, SOURCES / "packaging/shardguard.bash", *words]
    return set(filter(None, subprocess.check_output(command, cwd=cwd, text=True).splitlines()))


def test_completion_offers_the_commands():
    assert complete("") == {*COMMANDS, "--version", "--help"}
    assert complete("s") == {"setup", "status", "sandbox"}


@each_command
def test_completion_offers_a_commands_flags_but_not_in_place_of_a_value(command, tmp_path):
    assert complete(command, "--") == set(flags(command))
    for flag, action in flags(command).items():
        offered = complete(command, flag, "", cwd=tmp_path)
        assert ("--help" in offered) == (action.nargs in (0, "?")), flag
        assert not action.choices or offered == set(action.choices)


def test_completion_offers_the_settings():
    assert complete("sandbox", "--settings", "") == {f"{key}=" for key in DECLARED}


def test_completion_offers_paths(tmp_path):
    (tmp_path / "a folder").mkdir()
    (tmp_path / "a file").touch()
    assert complete("check", "--plugstack", "a", cwd=tmp_path) == {"a folder", "a file"}
    assert complete("build", "--prefix", "=", "a", cwd=tmp_path) == {"a folder"}
    assert complete("build", "--packages", "=") == {"pip", "system"}
