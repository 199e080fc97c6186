"""The soak's jobs. Each task allocates on the simulated GPU, and prints one line of what it was given."""

import random
from typing import NamedTuple

SHARDS = {"n1": 4, "n2": 8}  # of each GPU
MIB, HEADROOM, RESERVE = 16384, 512, 900

# Its arguments: the MiB that fit, and for a task that is alone in its job, the MiB that must be refused.
TASK = """#!/bin/sh
card=$(take-gpu-memory $1) && fits=yes || fits=no
card=${card%% MiB*} more=untried
if [ -n "$2" ] && [ -n "$SHARDGUARD_PLAN" ]; then
    take-gpu-memory $2 >/dev/null 2>&1
    [ $? = 1 ] && more=refused || more=granted
fi
echo "job=$SLURM_JOB_ID cap=${SHARDGUARD_LIMIT_MB:-none} card=${card##* } fits=$fits more=$more"
"""
# Runs for the whole soak, close to its budget, so that the monitor has a job that it could wrongly cancel.
RESIDENT = """#!/bin/sh
until [ -e stop ]; do
    began=$(date +%s.%N)
    srun -Q sh -c "sleep 5 | take-gpu-memory --hold $SHARDGUARD_LIMIT_MB" >/dev/null &&
        echo fits || echo refused $began $(date +%s.%N)
done
"""
# What scripts do to the variables in which the layers travel.
REWRITES = (
    "export LD_PRELOAD=libm.so.6 PYTHONPATH=/x; exec",
    "unset LD_PRELOAD PYTHONPATH;",
    "env -i PATH=$PATH SLURM_JOB_ID=$SLURM_JOB_ID SLURMD_NODENAME=$SLURMD_NODENAME "
    # No device cgroup hides the other GPUs here, so without the second the task would use a neighbour's.
    "SHARDGUARD_LIMIT_MB=$SHARDGUARD_LIMIT_MB CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES",
)
# One of n2's shards is too little for it.
GROWING = """out=$(mktemp -p .)
job=$(sbatch --parsable -J $NAME -w n2 --gres=shard:1 --shardguard=grow=8G -o $out \\
    --wrap 'take-gpu-memory 3000')
until state=$(squeue -h -t CD,F -j $job -o %T) && [ -n "$state" ]; do sleep 1; done
cat $out; rm $out; echo job=$job cap=$state
"""


class Job(NamedTuple):
    kind: str
    command: str  # which calls its job $NAME
    steps: int
    lines: list  # that it must print, without the job's id


def _capped(node, shards, procs=1, greedy=False):
    """A task's command, and its line."""
    budget = MIB * shards // SHARDS[node]
    cap = max(budget // procs - HEADROOM, budget // procs // 2)
    card = budget - min(RESERVE, budget // 2)
    line = f"cap={cap} card={card} fits=yes more={'refused' if greedy else 'untried'}"
    return f"./task {cap} {budget if greedy else ''}", line


def _choose(chance):
    node, shards = chance.choice(list(SHARDS)), chance.randint(1, 3)
    there = f"-Q -J $NAME -w {node}"
    job = f"{there} --gres=shard:{shards}"
    own, own_line = _capped(node, shards, greedy=True)
    part, part_line = _capped(node, 1)
    third, third_line = _capped(node, shards, 3)
    free, free_line = "./task 256", f"cap=none card={MIB} fits=yes more=untried"
    no_gpu, no_gpu_line = "sh -c 'echo job=$SLURM_JOB_ID cap=${SHARDGUARD_LIMIT_MB:-none}'", "cap=none"
    inner = [own, f"--gres=shard:1 {part}", f"--gres=none {no_gpu}", f"--shardguard=off {free}"]
    inner.append(f"--export=PATH {own}")
    script = "; ".join(f"srun -Q -i none {step}" for step in inner)
    lines = [own_line, part_line, no_gpu_line, free_line, own_line]
    batch = f"out=$(mktemp -u -p .); mkfifo $out; sbatch {job} -o $out <<'END'\n#!/bin/sh\n"
    batch += f"{own}; {script}\nEND\ncat $out; rm $out"
    if chance.random() < 0.005:  # seldom, since Slurm delays each rerun
        return Job("grows", GROWING, 2, ["cap=COMPLETED"])
    both = [_capped(name, 1)[1] for name in SHARDS]
    return chance.choice(
        [
            Job("one task", f"srun {job} {own}", 1, [own_line]),
            Job("rewritten", f"srun {job} sh -c '{chance.choice(REWRITES)} {own}'", 1, [own_line]),
            Job("several tasks", f"srun {job} -n3 {third}", 1, [third_line] * 3),
            Job("procs=", f"srun {job} --shardguard=procs=3 {third}", 1, [third_line]),
            Job("opted out", f"SHARDGUARD=off srun {job} {free}", 1, [free_line]),
            Job("whole GPU", f"srun {there} --gres=gpu:h100:1 ./task 15000", 1, [free_line]),
            Job("no GPU", f"srun {there} {no_gpu}", 1, [no_gpu_line]),
            Job("two nodes", "srun -Q -J $NAME -N2 --gres=shard:1 ./task 1536", 1, both),
            Job("allocation", f"salloc {job} sh <<'END'\n{script}\nEND", 5, lines),
            Job("batch job", batch, 6, [own_line, *lines]),
        ]
    )


def jobs(steps, seed):
    chance = random.Random(seed)
    while steps > 0:
        job = _choose(chance)
        steps -= job.steps
        yield job
