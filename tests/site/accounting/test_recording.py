"""What Slurm itself records, on which `shardguard usage` rests."""

from tests.helpers.quick import slow
from tests.site.accounting.cluster import hold


@slow
def test_slurm_records_the_largest_tasks_peak_and_the_sum_of_the_peaks(accounting_cluster):
    task = f"{hold('$((1000 + 500 * SLURM_PROCID))', 3)}; {hold(100, 3)}; sleep 2"
    job = accounting_cluster.submit(f"srun sh -c '{task}'", "--gres=shard:2", "--ntasks=2")
    accounting_cluster.wait_until_recorded()
    fields = ["--noconvert", "--parsable2", "--noheader", "--format=TRESUsageInMax,TRESUsageInTot"]
    largest, total = accounting_cluster.run("sacct", f"--jobs={job}.0", *fields).stdout.split()[-1].split("|")
    assert f"gres/gpumem={1500 << 20}," in largest
    assert f"gres/gpumem={2500 << 20}," in total
