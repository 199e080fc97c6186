"""The wheel, the sdist and a git URL, each in a new virtual environment outside the checkout."""

import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from shardguard.commands.parser import VERSION
from shardguard.installer import recipe
from shardguard.installer.toolchain import Interpreter, hidden_from_users
from tests.site.packaging.contents import assert_caps_a_job, assert_complete, files_under


@pytest.fixture(scope="module")
def sources(checkout, tmp_path_factory):
    """What pip is given, by kind."""
    dist, repository = tmp_path_factory.mktemp("dist"), tmp_path_factory.mktemp("git")
    checkout.make("dist", f"DIST={dist}")
    shutil.copytree(checkout.path, repository, dirs_exist_ok=True)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        subprocess.run([*git, *command], check=True)
    return {
        "wheel": dist / f"shardguard-{VERSION}-py3-none-any.whl",
        "sdist": dist / f"shardguard-{VERSION}.tar.gz",
        "git": f"git+file://{repository}",
    }


def install(source, venv, python="/usr/bin/python3"):
    subprocess.run([python, "-m", "venv", "--without-pip", venv], check=True)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "-q", "--no-compile"]
    subprocess.run([*pip, source], cwd="/", check=True)
    return venv / "bin/shardguard"


def private_python(folder):
    """Like one in a home folder: other users can read neither the program nor its library."""
    system = Interpreter.find()
    shutil.copytree(system.stdlib, folder / "lib" / Path(system.stdlib).name, symlinks=True)
    (folder / "bin").mkdir()
    folder.chmod(0o700)
    return shutil.copy(system.program, folder / "bin/python3")


def assert_demo_caps_a_job(command):
    run = subprocess.run([command, "demo"], cwd="/", capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "per_process_memory_fraction:0.21875" in run.stdout


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_the_demo_caps_a_real_job(sources, public_path, kind):
    assert_demo_caps_a_job(install(sources[kind], public_path / "venv"))


def test_a_python_that_others_cannot_read_gives_a_demo_and_an_installation(sources, public_path, tmp_path):
    home = tmp_path / "home"
    command = install(sources["wheel"], home / "venv", private_python(home))
    stdlib = subprocess.check_output([command.with_name("python"), "-c", "import os; print(os.__file__)"])
    assert stdlib.decode().startswith(str(home)) and hidden_from_users(home / "lib")
    assert_demo_caps_a_job(command)

    subprocess.run([command, "build", "--prefix", public_path, "--packages", "system"], cwd="/", check=True)
    shutil.rmtree(home)
    assert_complete(public_path)
    assert_caps_a_job(public_path)
    subprocess.run([public_path / "bin/shardguard", "uninstall"], cwd="/", check=True)
    assert not files_under(public_path)


def test_the_archives_hold_every_source_and_nothing_built(sources, checkout):
    folders = {name: f"shardguard/sources/{name}" for name in recipe.SOURCE_FOLDERS}
    folders["shardguard"] = "shardguard"
    expected = {
        f"{to}/{name}" for folder, to in folders.items() for name in files_under(checkout.path / folder)
    }
    with zipfile.ZipFile(sources["wheel"]) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
    with tarfile.open(sources["sdist"]) as sdist:
        assert {name.partition("/")[2] for name in sdist.getnames()} == {
            "PKG-INFO",
            *files_under(checkout.path),
        }
