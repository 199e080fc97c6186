"""A generated month of jobs in a real slurmdbd's tables, cloned from one job that really ran."""

import time

from shardguard.state.account import NOTE, Account
from tests.site.accounting.cluster import hold

ACCOUNTS = ("physics", "biology", "vision", "language", "chemistry", "teaching")
USERS = 60
DAYS = 30


def _clone(cluster, table, rows, changes):
    """Copies the table's first row once for each of `rows`, with some columns changed."""
    columns = [line.split("\t")[0] for line in cluster.sql(f"show columns from {table}").splitlines()]
    values = ", ".join(changes.get(name, f"model.`{name}`") for name in columns)
    assert set(changes) <= set(columns), set(changes) - set(columns)
    cluster.sql(f"insert into {table} select {values} from (select * from {table} limit 1) model, {rows}")


def _draw(salt, count):
    """SQL for a number below `count`, which is the same for a job in every run."""
    return f"(conv(left(md5(concat(seq, '{salt}')), 8), 16, 10) % {count})"


def _note():
    """SQL for a shard job's note. One in eight of the jobs that passed their budget was refused instead."""
    refused = "peak > shards * 5120 * 1048576 and seq % 8 = 0"
    peak = f"concat(if({refused}, shards * 5120, peak div 1048576), 'M')"
    values = {
        "job": "seq",
        "start": "drawn.time_start",
        "shards": "shards",
        "peak": peak,
        "shared_peak": peak,
    }
    values.update(used="if(peak, 'yes', 'no')", refused=f"if({refused}, 'yes', 'no')")
    values.update(need=f"concat(if({refused}, peak div 1048576, 0), 'M')")
    line = Account(node="n1", gpus=1, type="a100", total=8, memory=40 << 30, procs=1).encode()
    words = dict(word.split("=") for word in line.split())
    parts = (f"' {key}=', {values.get(key, repr(text))}" for key, text in words.items())
    return f"concat('{NOTE.strip()}', {', '.join(parts)})"


def prepare(cluster):
    """Runs the model job, and adds the users."""
    cluster.submit(hold(1000, 2), "--gres=shard:a100:1")
    cluster.wait_until_recorded()
    cluster.sacctmgr("add", "account", ",".join(ACCOUNTS[2:]))
    for first, account in enumerate(ACCOUNTS):
        names = ",".join(f"user{n:02d}" for n in range(first, USERS, len(ACCOUNTS)))
        cluster.sacctmgr("add", "user", names, f"account={account}")


def add_jobs(cluster, first, last):
    """Those with these ids, each with one step, ending at random in the last month. Users have habits."""
    tres = dict(line.split("\t") for line in cluster.sql("select name, id from tres_table").splitlines())
    user = f"floor({USERS} * pow({_draw('user', 1000)} / 1000, 2))"
    shards = f"elt(1 + (u + {_draw('shards', 2)}) % 7, 0, 1, 1, 2, 2, 4, 0)"
    budget = "if(shards, shards, 8) * 5120"
    part = f"pow({_draw('peak', 1000)} / 1000, 1.6) * if(shards and shards < 4 and u % 4 = 1, 1.7, 0.9)"
    peak = f"if({_draw('jax', 12)}, 300 + {budget} * {part}, 30720 * (shards = 0))"
    end = f"{int(time.time()) - 60} - {_draw('end', DAYS * 86400 - 7200)}"
    cluster.sql(f"""
        drop table if exists drawn;
        create table drawn as select seq, shards, time_end, acct, id_assoc, floor({peak}) * 1048576 as peak,
            time_end - 120 - floor(pow({_draw("time", 1000)} / 1000, 4) * 20000) as time_start,
            concat('1=1,4=1,', if(shards, concat('{tres["shard"]}=', shards), '{tres["gpu"]}=1')) as held
        from (select *, {shards} as shards from
            (select seq, {user} as u, {end} as time_end from seq_{first}_to_{last}) a) b
        join sandbox_assoc_table on user = concat('user', lpad(u, 2, '0'))
    """)
    both = {name: f"drawn.{name}" for name in ("time_start", "time_end")}
    both.update(job_db_inx="seq", tres_alloc="held")
    job = {"id_job": "seq", "account": "acct", "id_assoc": "drawn.id_assoc"}
    job.update(time_submit="drawn.time_start", time_eligible="drawn.time_start")
    job.update(job_name="elt(1 + seq % 5, 'train', 'notebook', 'sweep', 'infer', 'fold')")
    job.update(system_comment=f"if(shards, {_note()}, null)")
    _clone(cluster, "sandbox_job_table", "drawn", {**both, **job})
    usage = f"concat('1=0,2=1048576,6=0,7=0,8=0,{tres['gpumem']}=', peak)"
    _clone(
        cluster,
        "sandbox_step_table",
        "drawn",
        {**both, "tres_usage_in_max": usage, "tres_usage_in_tot": usage},
    )
