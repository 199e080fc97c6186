"""The page's code, and a user's folder in which to run it."""

import json
import re
import shutil
from pathlib import Path

from tests.helpers.clusters import CHECKOUT, wait_for

PAGE = (CHECKOUT / "docs/recipes.md").read_text()
PROGRAMS = Path(__file__).with_name("programs")
TIMEOUT = 400


def blocks(heading):
    """The code blocks of that section. Callers unpack them all, so that none goes untested."""
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"^```\w+\n(.*?)^```$", section, re.MULTILINE | re.DOTALL)


class Project:
    """It starts with a copy of programs/, and has the tools on PATH."""

    def __init__(self, cluster, commands, folder):
        self.cluster, self.folder = cluster, folder
        shutil.copytree(PROGRAMS, folder, ignore=shutil.ignore_patterns("__pycache__"))
        for path in (folder, *folder.iterdir()):
            shutil.chown(path, cluster.user)
        path = f"{commands}:{cluster.environment()['PATH']}"
        self.env = {"PATH": path, "HOME": str(folder), "PWD": str(folder)}

    def write(self, name, text):
        (self.folder / name).write_text(text)
        shutil.chown(self.folder / name, self.cluster.user)

    def run(self, script, **variables):
        """Runs shell lines that must succeed, waits for their jobs, and gives what the lines printed."""
        env = {**self.env, **variables}
        result = self.cluster.run("bash", "-ec", script, cwd=self.folder, env=env, timeout=TIMEOUT)
        assert result.returncode == 0, result.stdout + result.stderr + self.logs()
        wait_for(lambda: not self.cluster.run("squeue", "-h").stdout, TIMEOUT)
        return result.stdout

    def logs(self):
        paths = [path for end in ("out", "err", "log") for path in self.folder.rglob(f"*.{end}")]
        return "".join(f"\n--- {path}\n{path.read_text(errors='replace')}" for path in paths)

    def tries(self):
        """For each run of a job, in order, what its workers reported. programs/train.py writes these."""
        runs = sorted(self.folder.glob("run-*"), key=lambda run: [*map(int, run.name.split("-")[1:])])
        return [[json.loads(path.read_text()) for path in run.glob("*.json")] for run in runs]

    def states(self):
        """How the jobs that were submitted from here have ended."""
        lines = self.cluster.run("squeue", "-h", "--states=all", "--format=%T %Z").stdout.splitlines()
        return [line.split()[0] for line in lines if line.endswith(f" {self.folder}")]
