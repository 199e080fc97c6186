"""The man pages and the completion say what the parser and the settings declare."""

import argparse
import re
import subprocess

import pytest

from shardguard.commands import exits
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


def sections(page):
    """The text under each heading and subheading, by its first word or two."""
    text = (PAGES / page).read_text().replace("\\-", "-")
    parts = re.split(r"^\.S[HS] (\w+(?: options?| STATUS)?).*\n", text, flags=re.M)
    return dict(zip(parts[1::2], parts[2::2]))


def entries(section):
    """Each tagged paragraph's text, by the first word of its tag."""
    return dict(re.findall(r"^\.TP\n\.B\w? (\S+).*\n((?:(?!\.TP).*\n)*)", section, re.M))


@pytest.mark.parametrize("page", ["shardguard.1", "spank_shardguard.8"])
def test_a_page_is_sound_roff(page):
    lint = subprocess.run(["mandoc", "-Tlint", "-Wwarning", PAGES / page], capture_output=True, text=True)
    assert [line for line in lint.stdout.splitlines() if "date in the future" not in line] == []


@each_command
def test_the_page_has_each_flag_of_a_command_with_its_default(command):
    page = sections("shardguard.1")
    described = entries(page[command])
    for group in re.findall(r"the (\w+ options?)", page[command]):
        described.update(entries(page[group]))
    assert {*described, "--help"} == set(flags(command))
    for flag, text in described.items():
        default = re.search(r"\(default: (\d+)\)", flags(command)[flag].help)
        assert not default or f"default is {default[1]}." in text or "As for" in text


def test_the_page_has_the_exit_codes():
    codes = entries(sections("shardguard.1")["EXIT STATUS"])
    assert set(map(int, codes)) == {exits.OK, exits.FOUND, 2, exits.FAILED}


def test_the_plugins_page_has_each_setting_with_its_default():
    described = entries(sections("spank_shardguard.8")["SETTINGS"])
    assert list(described) == [f"{key}={setting.default}" for key, setting in DECLARED.items()]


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
