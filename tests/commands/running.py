"""Running the installed command on a sandbox."""

import json
import shutil

from tests.helpers.clusters import wait_for

MIB = 1 << 20
# Markup for rich, quotes for shells and labels, an escape sequence, a line break, and a stray byte.
HOSTILE = "[red]a\"'`id`$(id)\\ \x1b[2J\nz\udcff"
HOSTILE_SHOWN = "[red]a\"'`id`$(id)\\ \\x1b[2J\\nz\\xff"


def shardguard(cluster, *arguments, inside=(), **options):
    """`inside` is the start of a command line that runs it, such as an srun."""
    result = cluster.run(*inside, cluster.installation.command, *arguments, **options)
    assert "Traceback" not in result.stderr, result.stderr
    return result


def report(cluster, *arguments, status=0, **options):
    result = shardguard(cluster, *arguments, "--json", **options)
    assert result.returncode == status, result.stdout + result.stderr
    return json.loads(result.stdout)


def hold(cluster, *arguments, **options):
    """Like `cluster.hold`, but waits until the batch script runs, and so has its folder on the node."""
    job = cluster.hold(*arguments, **options)
    wait_for(lambda: {*cluster.named("sleep")} & {*cluster.running(f"SLURM_JOB_ID={job}\0", "environ")})
    return job


def rows(output):
    return [" ".join(line.split()) for line in output.split("\n")]


def copy_of(installation, folder):
    """An installation to damage."""
    shutil.copytree(installation.prefix, folder / "copy")
    return type(installation)(folder / "copy")
