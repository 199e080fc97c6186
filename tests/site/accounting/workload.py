"""One job of each shape, run side by side. A shard of an a100 is 5120 MiB, and one of a t4 4096 MiB."""

from tests.helpers.clusters import OTHER_USER, wait_for
from tests.site.accounting.cluster import hold

# A formula, markup for a page and for rich, sacct's delimiter, and a line that looks like a record.
HOSTILE = "=1+1,<script>alert(1)</script>[red]|\x1b[2J\n7|7|root|"
HOSTILE_SHOWN = "=1+1,<script>alert(1)</script>[red]|\\x1b[2J\\n7|7|root|"


def a100(shards):
    return f"--gres=shard:a100:{shards}"


def step(mib, flags=""):
    return f"srun {flags} sh -c '{hold(mib)}'"


MANY_STEPS = f"""
    for n in $(seq 20); do srun -n1 true; done
    {step(1000, "--overlap -n1")} & {step(1500, "--overlap -n1")}; wait
    sleep 1; {step(2000, "-n1")}
"""
REQUEUED = f"""
    if [ -z "$SLURM_RESTART_COUNT" ]; then {hold(6000, 6)}; scontrol requeue $SLURM_JOB_ID; sleep 30; exit; fi
    {hold(2000)}
"""
JOBS = {
    "requeued": (REQUEUED, a100(1), "--nodelist=n1"),
    "spare": (hold(3000), a100(3)),
    "whole": (hold(3000), "--gres=gpu:a100:1", f"--job-name={HOSTILE}"),
    "fills": (hold(30720), "--gres=gpu:a100:1"),
    "two_gpus": (hold(2000), "--gres=gpu:a100:2"),
    "two_nodes": (step("$((2000 + 3000 * SLURM_PROCID))"), a100(4), "--nodes=2", "--ntasks-per-node=1"),
    "uneven": (step("$((3500 - 3000 * SLURM_PROCID))"), a100(1), "--ntasks=2", "--nodes=1"),
    "many_steps": (MANY_STEPS, a100(2)),
    "heterogeneous": (f"{step(700)} : sh -c '{hold(5000)}'", a100(2), ":", "--gres=shard:t4:1"),
    "array": (hold("$((1000 + 1100 * SLURM_ARRAY_TASK_ID))"), a100(1), "--array=0-3"),
    "small_array": (hold("$((500 + 500 * SLURM_ARRAY_TASK_ID))"), "--gres=shard:t4:2", "--array=0-1"),
    "failed": (f"{hold(1000)}; false", a100(2)),
    "unread": ("true", a100(1)),
    "no_gpu": ("true",),
}


def release(cluster, *jobs):
    """Slurm would hold a requeued job back for two minutes."""
    listing = ("squeue", "-h", "-j", ",".join(jobs), "-o", "%r")
    wait_for(lambda: cluster.run(*listing).stdout.count("BeginTime") == len(jobs), timeout=120)
    cluster.run("sleep", "2")  # so that no sample of the first run falls in the second run's first second
    for job in jobs:
        cluster.run("scontrol", "update", f"job={job}", "starttime=now", user="root")


def run(cluster):
    """Gives each job's id by its name, once all have ended. The job `over` is the other user's."""
    ids = {
        name: cluster.submit(script, f"--job-name={name}", *flags) for name, (script, *flags) in JOBS.items()
    }
    over = ["srun", "--job-name=over", a100(1), "sh", "-c", f"echo $SLURM_JOB_ID; {hold(9000)}"]
    ids["over"] = cluster.run(*over, user=OTHER_USER).stdout.split()[0]
    release(cluster, ids["requeued"])
    cluster.wait_until_recorded()
    return ids
