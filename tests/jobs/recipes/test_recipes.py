"""Runs the code of docs/recipes.md with the real tools, on a simulated GPU whose shards have 4 GiB.

Two workers need 5000 MiB each. Either would fit the first try's budget alone, but both do not.
"""

import json
import re

import pytest

from tests.jobs.recipes.project import PAGE, blocks

pytestmark = pytest.mark.root


def workers(budget, cap, *refused):
    return [{"budget": budget, "cap": cap, "refused": one} for one in refused]


# A cap is a worker's part of the budget, less 512 MiB. With a shard fewer, each would be below the request.
TOO_SMALL = workers(8192, 3584, False, True)
ENOUGH = workers(16384, 7680, False, False)


def assert_tries(project, *expected):
    tries = [sorted(run, key=lambda worker: worker["refused"]) for run in project.tries()]
    assert tries == list(expected), project.logs()


def test_snakemake_asks_for_more_at_its_second_attempt(project):
    snakefile, command = blocks("Snakemake")
    project.write("Snakefile", snakefile)
    project.run(
        f"{command.strip()} --slurm-init-seconds-before-status-checks=2 --seconds-between-status-checks=2"
    )
    assert_tries(project, TOO_SMALL, ENOUGH)
    assert (project.folder / "trained").exists()


def test_jupyterhubs_form_sizes_a_server_whose_kernels_divide_it(project):
    _, config = blocks("Jupyter")
    project.write("jupyterhub_config.py", config)
    assert project.run("python hub.py 3 6").split() == ["error", "error", "ok", "ok"]
    assert_tries(project, TOO_SMALL, ENOUGH)


def test_rays_fractional_tasks_divide_a_job_that_grows(project):
    program, command = blocks("Ray")
    project.write("tasks.py", program)
    # With these Ray uses loopback, and does not ask the clouds' metadata servers where it runs.
    project.write("ray_bootstrap_config.yaml", "provider: {type: local}\n")
    offline = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    small = {"RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(80 << 20)}
    patient = {"RAY_raylet_start_wait_time_s": "200", "RAY_agent_register_timeout_ms": "200000"}
    project.run(command, **offline, **small, **patient, RAY_TMPDIR=str(project.cluster.work))
    assert_tries(project, TOO_SMALL, ENOUGH)
    assert project.states() == ["COMPLETED"]


def test_an_unattended_notebook_grows(project):
    command, _ = blocks("Jupyter")
    code = "from train import train; train(workers=1)"
    cell = {"cell_type": "code", "source": code, "metadata": {}, "outputs": [], "execution_count": None}
    notebook = {"cells": [cell], "metadata": {}, "nbformat": 4, "nbformat_minor": 4}
    project.write("train.ipynb", json.dumps(notebook))
    project.run(command)
    assert_tries(project, workers(4096, 3584, True), workers(8192, 7680, False))
    assert project.states() == ["COMPLETED"]


def test_dask_retries_on_a_larger_cluster(project):
    (program,) = blocks("Dask")
    project.write("main.py", program)
    project.run("python main.py", DASK_JOBQUEUE__SLURM__INTERFACE="lo")
    assert_tries(project, TOO_SMALL, ENOUGH)


def test_without_procs_each_dask_worker_has_the_jobs_whole_cap(project):
    (program,) = blocks("Dask")
    project.write(
        "main.py", program.replace(', "--shardguard=procs=2"', "").replace('("3G", "6G")', '["12G"]')
    )
    project.run("python main.py", DASK_JOBQUEUE__SLURM__INTERFACE="lo")
    assert_tries(project, workers(16384, 15872, False, False))


def test_submitit_retries_with_more(project):
    (program,) = blocks("submitit")
    project.write("main.py", program)
    project.run("python main.py")
    assert_tries(project, TOO_SMALL, ENOUGH)


def test_submitit_does_not_retry_a_job_that_failed_for_another_reason(project):
    (program,) = blocks("submitit")
    project.write("main.py", program)
    project.write("train.py", "def train():\n    raise ValueError('no data')\n")
    assert "ValueError: no data" in project.run("! python main.py 2>&1")
    assert project.states() == ["FAILED"]


def test_hydra_sweeps_again_with_more(project):
    config, command = blocks("Hydra")
    project.write("config.yaml", config)
    project.run(command)
    assert_tries(project, TOO_SMALL, ENOUGH)


def test_nextflows_options_give_more_at_the_second_attempt(project):
    """Nextflow itself does not run. This is the header that its SlurmExecutor writes for a task."""
    (config,) = blocks("Nextflow")
    before, gib, after = re.search(
        r'clusterOptions = { "(.*)\${(\d+) \* task.attempt}(.*)" }', config
    ).groups()
    for attempt in range(1, 2 + int(re.search(r"maxRetries = (\d+)", config)[1])):
        flags = ["-J nf-train", "--no-requeue", "--signal B:USR2@30", f"{before}{int(gib) * attempt}{after}"]
        header = "".join(f"#SBATCH {flag}\n" for flag in flags)
        project.write(".command.run", f"#!/bin/bash\n{header}python train.py --workers 2\n")
        project.run("sbatch .command.run")
    assert_tries(project, TOO_SMALL, ENOUGH)


def test_open_ondemands_form_is_launched_with_its_default_and_then_with_more(project):
    """Open OnDemand itself does not run. Ruby's ERB renders the template."""
    form, template = blocks("Open OnDemand")
    project.write("form.yml", form)
    project.write("submit.yml.erb", template)
    project.run("ruby ondemand.rb")
    project.run("ruby ondemand.rb 6")
    assert_tries(project, TOO_SMALL, ENOUGH)


def test_every_recipe_on_the_page_has_a_test(request):
    headings = set(re.findall(r"^## (.*)", PAGE, re.MULTILINE))
    assert headings == set(re.findall(r'= blocks\("([\w ]+)"\)', request.path.read_text()))
