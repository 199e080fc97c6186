"""The command's arguments and failures, and `demo`, `sandbox` and `build`."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from shardguard.commands import main
from shardguard.commands.parser import VERSION
from shardguard.errors import SetupError
from shardguard.monitor import metrics
from shardguard.sandbox import demo
from tests.commands.running import MIB, copy_of
from tests.helpers.clusters import CHECKOUT
from tests.site.monitor.test_overruns import snapshot


def run(*command, env=None, **options):
    # Never the machine's own cluster.
    env = {**os.environ, "SLURM_CONF": "/nonexistent/slurm.conf", **(env or {})}
    return subprocess.run(command, capture_output=True, text=True, env=env, timeout=300, **options)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("", "required: COMMAND"),
        ("fit lots", "expected a size such as 512M or 1.5G, not 'lots'"),
        ("fit 0", "expected a size above 0"),
        ("fit 1G --procs 0", "from 1 to 65535, not '0'"),
        ("explain 1;2", "expected a job's id"),
        ("fit 1G --flags --json", "--json: not allowed with argument --flags"),
        ("watch --interval nan", "expected seconds"),
        ("watch --cancel-after 0", "expected seconds, above 0"),
        ("watch --cancel 5", "unrecognized arguments"),
        ("watch --listen localhost", "expected a port"),
        ("sandbox --gpu a100", "expected TYPE:SHARDS[:SIZE]"),
    ],
)
def test_a_bad_argument_is_named_and_exits_2(capsys, arguments, says):
    with pytest.raises(SystemExit) as stop:
        main.parser().parse_args(arguments.split())
    assert stop.value.code == 2 and says in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("explain", "/nonexistent/slurm.conf does not exist; set SLURM_CONF"),
        ("fit 1G", "does not exist"),
        ("status", "does not exist"),
        ("watch", "does not exist"),
        ("sandbox --settings mod=report", "did you mean mode?"),
        ("sandbox --gpu t4:2:16G --gpu t4:2:8G", "the GPUs of type t4 have two sizes"),
        ("sandbox --simulate --gpu t4:2", "a simulated GPU needs its size"),
        ("sandbox --user nosuchuser", "there is no user 'nosuchuser'"),
        ("build --prefix /tmp/a:b", "without spaces or punctuation"),
    ],
)
def test_a_failure_is_one_line_and_exits_3(arguments, says):
    result = run(sys.executable, "-m", "shardguard", *arguments.split(), cwd=CHECKOUT)
    assert (result.returncode, result.stderr.count("\n"), result.stdout) == (
        3,
        1,
        "",
    ) and says in result.stderr


def test_the_version_is_the_packages():
    assert f'\nversion = "{VERSION}"\n' in (CHECKOUT / "pyproject.toml").read_text()


def test_the_docs_name_every_metric():
    listed = re.findall(r"`shardguard_(\w+)`", (CHECKOUT / "docs/monitoring.md").read_text())
    polled = snapshot("O")
    polled.sources = ("nvml",)
    names = [one.name + "_total" * (one.type == "counter") for one in metrics.families(polled, 0, 0)]
    assert [f"shardguard_{name}" for name in listed] == names


def test_the_demo_caps_real_jobs_and_leaves_nothing_behind(installation, public_path):
    result = run(installation.command, "demo", env={"TMPDIR": str(public_path), "PYTORCH_ALLOC_CONF": "a:b"})
    assert result.returncode == 0, result.stderr
    assert "PYTORCH_ALLOC_CONF=per_process_memory_fraction:0.21875\n" in result.stdout
    assert "its driver are simulated" in result.stdout and "reason=opted_out" in result.stdout
    for line in ("4096 MiB", "out of memory after 3584 MiB", "took 10000 MiB"):
        assert f"\n{line}\n" in result.stdout
    assert not list(public_path.iterdir())


def test_a_simulated_sandbox_has_cards_of_the_given_sizes_and_all_the_layers(installation):
    script = "take-gpu-memory 128; srun -Q --gres=shard:2 take-gpu-memory"
    result = run(installation.command, "sandbox", "--simulate", "--gpu=t4:4:8G", "--", "sh", "-c", script)
    assert result.stdout.splitlines() == [
        "Simulated GPU: 8192 MiB",
        "took 128 MiB",
        "Simulated GPU: 3196 MiB",
        "out of memory after 3584 MiB",
    ]


def test_an_installation_has_no_file_that_a_search_for_the_real_driver_would_find(installation):
    assert not [*installation.prefix.rglob("libcuda.so*"), *installation.prefix.rglob("nvidia-smi")]


def test_the_demo_fails_where_the_plugin_does_not_cap(installation, public_path):
    broken = copy_of(installation, public_path)
    broken.plugin.unlink()
    with pytest.raises(SetupError, match="the demo failed: that job should have printed"):
        demo.show(broken)


def test_a_sandbox_has_the_given_gpus_and_settings_and_passes_on_the_exit_code(installation):
    layout = ["--gpu=h100:8:80G", "--gpu=t4:2:16G", "--nodes=2", "--settings=headroom=1G quiet=yes"]
    script = "srun -Q -w n2 --gres=shard:h100:2 shardguard explain --json; exit 7"
    result = run(installation.command, "sandbox", *layout, "--", "sh", "-c", script)
    answer = json.loads(result.stdout)
    assert (result.returncode, answer["node"], answer["cap_bytes"]) == (7, "n2", 19456 * MIB)


def test_a_sandboxs_shell_reads_commands_and_the_cluster_ends_with_it(installation):
    result = run(installation.command, "sandbox", input="sinfo -h -p gpu -o %G\necho $SLURM_CONF\n")
    gres, conf = result.stdout.split()
    assert gres == "gpu:a100:2,shard:a100:8" and "stand-ins" in result.stderr and not Path(conf).exists()


def test_a_sandbox_that_is_terminated_tidies_up(installation):
    command = [
        installation.command,
        "sandbox",
        "--",
        "sh",
        "-c",
        "(sleep 600 &); echo $SLURM_CONF; sleep 600",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as sandbox:
        conf = Path(sandbox.stdout.readline().strip())
        assert conf.exists()
        sandbox.terminate()
        assert sandbox.communicate(timeout=60)[0] == ""
    assert sandbox.returncode == 128 + signal.SIGTERM and not conf.parent.parent.exists()


def test_build_renews_the_installation_that_it_belongs_to(installation, public_path, start_cluster):
    stale = copy_of(installation, public_path)
    stale.plugin.write_text("built for another Slurm")
    result = run(stale.command, "build")
    assert result.returncode == 0 and stale.plugstack_line() in result.stdout, result.stderr
    assert start_cluster(installation=stale).srun("--gres=shard:1").env["SHARDGUARD_FRACTION"] == "0.25"


HALF_MADE = """
import signal, sys
from shardguard.commands.exits import exit_on
class Stream:
    def __init__(self):
        signal.raise_signal(signal.SIGTERM)
        self.socket = None
    def __del__(self):
        self.socket
{}
Stream()
"""


def test_a_command_that_is_stopped_inside_a_constructor_prints_no_traceback():
    handlers = "exit_on(signal.SIGTERM, 7)", "signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))"
    ours, control = (run(sys.executable, "-c", HALF_MADE.format(one), cwd=CHECKOUT) for one in handlers)
    assert (ours.returncode, ours.stderr) == (7, "") and "Traceback" in control.stderr
