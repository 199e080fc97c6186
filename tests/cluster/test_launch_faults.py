"""Faults around the plugin, injected into slurmstepd: in another plugin, in the C library and in Slurm."""

import pytest

from tests.cluster.shorthand import ONE, on_terminal, ours, said
from tests.helpers.clusters import TestCluster, compiled, wait_for

FAILING_PLUGIN = """
#include <slurm/spank.h>
SPANK_PLUGIN(failing, 1)
int slurm_spank_task_exit(spank_t spank, int count, char **words) { return -1; }
"""
PRELOADED = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pwd.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>
#include <slurm/spank.h>
#define NEXT(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

int getpwuid_r(uid_t uid, struct passwd *entry, char *space, size_t size, struct passwd **found)
{
    char name[16];
    prctl(PR_GET_NAME, name);
    if (strcmp(name, "shardguard-ask") == 0 && access(FOLDER "/slow", F_OK) == 0 && !unlink(FOLDER "/slow"))
        sleep(600);
    return NEXT(getpwuid_r)(uid, entry, space, size, found);
}

void *dlopen(const char *path, int flags)
{
    if (path && strstr(path, "/policy.so") && !unlink(FOLDER "/cold"))
        sleep(5);
    return NEXT(dlopen)(path, flags);
}

spank_err_t spank_setenv(spank_t spank, const char *name, const char *value, int overwrite)
{
    char refused[64] = "";
    spank_getenv(spank, "REFUSE", refused, sizeof refused);
    return strcmp(name, refused) == 0 ? ESPANK_ERROR : NEXT(spank_setenv)(spank, name, value, overwrite);
}
"""


@pytest.fixture(scope="module")
def shared_cluster(installation, public_module_path):
    preloaded = compiled(PRELOADED, public_module_path / "faults.so")

    class Faulty(TestCluster):
        def _spawn(self, name, command, extra):
            faults = {"LD_PRELOAD": f"{self.loopback}:{preloaded}"} if name == "n1" else {}
            super()._spawn(name, command, {**extra, **faults})

    with Faulty(installation) as cluster:
        yield cluster


@pytest.mark.parametrize("flags", ["", "--pty"])
def test_a_step_ends_although_a_required_plugin_before_ours_fails_at_its_tasks_exit(
    cluster, public_path, flags
):
    """Slurm then skips our hook, and waits a minute for any output that is still open."""
    conf = cluster.etc / "plugstack.conf"
    conf.write_text(f"required {compiled(FAILING_PLUGIN, public_path / 'failing.so')}\n{conf.read_text()}")
    command = on_terminal(f"srun {flags} --gres=shard:1 printenv XLA_PYTHON_CLIENT_MEM_FRACTION")
    assert ONE in cluster.run("sh", "-c", command, timeout=40).stdout
    wait_for(lambda: not cluster.named("slurmstepd"))
    assert "task_exit() failed" in cluster.log()
    assert not list((cluster.state_dir / "n1/jobs").iterdir())


def test_nothing_keeps_a_terminal_open_for_a_receipt_where_there_is_no_state_dir(cluster):
    """slurmstepd would not end that process, and srun would wait for it."""
    cluster.configure("gpu_memory=16G shards_per_gpu=4 state_dir=/dev/null/state")
    srun = cluster.popen("sh", "-c", on_terminal("srun -Q --pty --gres=shard:1 sh -c 'tty; exec sleep 600'"))
    assert any("/dev/pts/" in line for line in srun.stdout)
    wait_for(lambda: not cluster.named("shardguard"))


@pytest.mark.parametrize("exempt", [True, False])
def test_exemptions_hold_while_the_users_name_cannot_be_looked_up(cluster, public_module_path, exempt):
    cluster.configure(f"gpu_memory=16G exempt_users={cluster.user if exempt else 'forged'}")
    slow = public_module_path / "slow"
    slow.touch()
    env = cluster.srun("--gres=shard:1", "--export=ALL,SLURM_JOB_USER=forged").env
    assert not slow.exists(), "the lookup has hung"
    assert (ours(env) == {}) == exempt
    assert "silent" not in cluster.logged()[-1]


def test_exemptions_hold_where_the_interpreter_takes_half_of_the_timeout_to_start(
    cluster, public_module_path, public_path
):
    """As from a slow filesystem. No agent is in this state_dir, so the step embeds the interpreter."""
    wait_for(lambda: not cluster.named("slurmstepd"))
    cluster.configure(f"gpu_memory=16G exempt_users={cluster.user} timeout=10 state_dir={public_path}/state")
    cold = public_module_path / "cold"
    cold.touch()
    assert ours(cluster.srun("--gres=shard:1").env) == {}
    assert not cold.exists()


@pytest.mark.parametrize("on_error", ["run", "fail"])
def test_a_variable_that_slurm_refuses_is_a_fault_and_leaves_no_half_of_a_cap(cluster, on_error):
    cluster.configure(f"gpu_memory=16G on_error={on_error}")
    own = {"PYTORCH_CUDA_ALLOC_CONF": "backend:native", "PYTHONPATH": "/own"}
    capped = ours(cluster.srun("--gres=shard:1", env=own).env)
    last = [name for name in capped if name not in own][-1]
    result = cluster.run("srun", "--gres=shard:1", "env", env={**own, "REFUSE": last})
    [line] = said(result.stderr)
    assert f"error: Slurm did not set the variable {last}; the task " in line
    env = dict(entry.split("=", 1) for entry in result.stdout.splitlines() if "=" in entry)
    assert (result.returncode, ours(env)) == ((0, own) if on_error == "run" else (1, {}))
