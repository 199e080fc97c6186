"""shardguard's acceptance suite for ReFrame. example_site.py shows the facts that a site gives it.

What a test expects comes from those facts, never from shardguard. A test that takes GPU memory holds a whole
GPU's shards and runs steps on some of them, so it harms no other job where the cap fails.

A test is skipped, with the reason, where no environment lists its framework, where Python cannot find the
framework on the node, or where the site's layers do not promise what it checks. Its tags are `shardguard`,
its framework, and one of `smoke`, `single`, `ranks`, `optout` and `neighbour`.

ReFrame's stage folder has a failed test's script and output. What to look at:

    0 of 2 steps had a cap       `shardguard check` on the node; mode=, partitions= and the exemptions
    the fraction is ...          the site's facts, against `shardguard explain` in a shard job
    a task took ... MiB          too much: a module replaces PYTHONPATH; too little: the GPU has another user
    0 of 1 tasks finished        the job's error file; the submitting host may lack the plugin
    the neighbour was refused    greedy.out
"""

import re

import reframe as rfm
import reframe.core.runtime
import reframe.utility.sanity as sn
from reframe.core.builtins import parameter, run_after, run_before, sanity_function
from reframe.core.exceptions import ConfigError

MODULES = {"pytorch": "torch", "jax": "jax", "tensorflow": "tensorflow"}
ROUNDING = 1.02  # CUDA, NVML and data sheets differ on a GPU's size by about this much
RESERVE_MIB = 900  # of a budget, which CUDA's total leaves out under the view layer
ENOUGH = 0.75  # of its cap, a process must really get


class Site:
    """The facts under `shardguard` in a partition's extras."""

    REQUIRED = ("gpu_memory_mib", "shards_per_gpu")

    def __init__(self, partition):
        facts = {"shards": 1, "headroom_mib": 512, "layers": "env,python,driver,view", "allow_off": True}
        given = partition.extras.get("shardguard", {})
        problems = [f"lacks {key}" for key in self.REQUIRED if key not in given]
        problems += [f"has the unknown key {key}" for key in given if key not in (*facts, *self.REQUIRED)]
        if problems:
            raise ConfigError(f"extras['shardguard'] of {partition.fullname} {' and '.join(problems)}")
        vars(self).update({**facts, **given})
        if not 0 < 2 * self.shards <= self.shards_per_gpu:
            raise ConfigError(f"shards of {partition.fullname} must be from 1 to half of shards_per_gpu")
        if not partition.get_resource("shard", count=1):
            raise ConfigError(f"{partition.fullname} needs a resource named shard, with a {{count}}")

    def most(self, cap):
        """What a task may hold. Where its cap is above CUDA's visible total, the budget is the limit."""
        budget = self.gpu_memory_mib * self.shards / self.shards_per_gpu
        return budget if "view" in self.layers and cap >= budget - min(RESERVE_MIB, budget / 2) else cap

    def cap(self, shards, procs=1, reserve=0):
        """MiB for each process."""
        part = self.gpu_memory_mib * shards / self.shards_per_gpu / procs
        return max(part - max(self.headroom_mib, reserve), part / 2)


def environments():
    partitions = reframe.core.runtime.runtime().system.partitions
    return [[*partition.environs] for partition in partitions if "shard" in partition.features]


class ShardTest(rfm.RunOnlyRegressionTest):
    valid_systems = ["+shard"]  # noqa: RUF012 (ReFrame gives each test a copy)
    num_tasks = 1
    time_limit = "10m"

    @run_after("init")
    def choose_any_environment(self):
        self.valid_prog_environs = [each[0].name for each in environments() if each]

    @run_after("setup")
    def read_site(self):
        self.site = Site(self.current_partition)


@rfm.simple_test
class ShardJobIsToldItsCap(ShardTest):
    descr = "A batch script and its step see the right cap. It needs no framework, and takes no GPU memory."
    executable = "grep"

    @run_after("init")
    def add_tags(self):
        self.tags = {"shardguard", "smoke"}

    @run_before("run")
    def prepare(self):
        self.extra_resources = {"shard": {"count": self.site.shards}}
        # The kernel's copy has the fraction of the real card. A program reads one of the visible card.
        self.executable_opts = ["-z", "SHARDGUARD_FRACTION=", "/proc/self/environ"]
        self.prerun_cmds = [" ".join([self.executable, *self.executable_opts])]

    @sanity_function
    def both_have_the_fraction(self):
        fractions = sn.evaluate(
            sn.extractall(r"(?m)(?:^|\0)SHARDGUARD_FRACTION=([\d.]+)", self.stdout, 1, float)
        )
        sn.assert_eq(len(fractions), 2, "{0} of {1} steps had a cap; is the plugin enabled?").evaluate()
        site = self.site
        # The headroom comes off only where the plugin knows the GPU's size.
        share = site.shards / site.shards_per_gpu
        expected = site.cap(site.shards) / site.gpu_memory_mib
        return sn.all(
            sn.assert_true(
                abs(fraction / expected - 1) < ROUNDING - 1,
                f"the fraction is {fraction}, not {expected:.4g}"
                + ("; set gpu_memory= in plugstack.conf" if abs(fraction / share - 1) < 0.001 else ""),
            )
            for fraction in fractions
        )


class FrameworkTest(ShardTest):
    framework = parameter(MODULES)
    kind = None

    @run_after("init")
    def choose_environments(self):
        self.tags = {"shardguard", self.framework, self.kind}
        # Where none has the framework, the test stays in one, to be skipped with its reason.
        names = set()
        for each in environments():
            names.update([e.name for e in each if self.framework in e.features] or [e.name for e in each[:1]])
        self.valid_prog_environs = sorted(names)

    @run_after("setup")
    def take_a_whole_gpu(self):
        self.skip_if(
            self.framework not in self.current_environ.features,
            f"{self.framework} is not among the features of the environment {self.current_environ.name}",
        )
        self.skip_if(
            self.framework == "tensorflow" and self.site.layers == "env",
            "the env layer alone does not cap TensorFlow",
        )
        self.extra_resources = {"shard": {"count": self.site.shards_per_gpu}}
        self.executable = self.current_environ.extras.get("python", "python3")

    def step_options(self, shards):
        return ["--overlap", *self.current_partition.get_resource("shard", count=shards)]

    def fill_options(self, cap, most):
        step = min(max(1 << int(cap / 8).bit_length() >> 1, 2), 256)
        return ["fill.py", MODULES[self.framework], f"--step={step}", f"--most={int(most)}"]

    def fill(self, shards, cap, most, *flags):
        """Makes the test's step one that asks for `most` MiB in each task."""
        self.job.launcher.options += [*self.step_options(shards), *flags]
        self.executable_opts = self.fill_options(cap, most)

    def read(self, name):
        with open(f"{self.stagedir}/{name}", errors="replace") as file:
            return file.read()

    @run_before("sanity")
    def skip_if_not_installed(self):
        self.skip_if(
            "fill: missing=" in self.read(self.job.stdout),
            f"{self.executable} cannot find {MODULES[self.framework]} in {self.current_environ.name}",
        )

    def results(self, name):
        """Each task's MiB, and whether it was refused."""
        found = re.findall(r"fill: rank=\d+ held=(\d+) refused=(\w+)", self.read(name))
        last = "".join(self.read(self.job.stderr).splitlines()[-1:]).replace("{", "{{").replace("}", "}}")
        message = f"{len(found)} of {self.num_tasks} tasks finished; their errors end with: {last}"
        sn.assert_eq(len(found), self.num_tasks, message).evaluate()
        return [(int(held), refused == "yes") for held, refused in found]

    def assert_capped(self, name, cap):
        least, most = cap, ROUNDING * self.site.most(cap)
        if "view" in self.site.layers and self.framework != "pytorch":  # their caps leave the reserve free
            least = self.site.cap(self.site.shards, self.num_tasks, RESERVE_MIB)
        for held, refused in self.results(name):
            message = f"a task took {held} MiB, and its cap should be {cap:.0f} MiB"
            sn.assert_true(refused and ENOUGH * least <= held <= most, message).evaluate()
        return True

    def assert_satisfied(self, who):
        ((held, refused),) = self.results(self.job.stdout)
        return sn.assert_false(refused, f"{who} was refused memory at {held} MiB")


@rfm.simple_test
class OneTaskIsCapped(FrameworkTest):
    descr = "A greedy task gets its cap, and then the framework's out-of-memory error."
    kind = "single"

    @run_before("run")
    def prepare(self):
        self.cap = self.site.cap(self.site.shards, self.num_tasks)
        self.fill(self.site.shards, self.cap, 1.5 * self.cap)

    @sanity_function
    def each_task_got_its_cap(self):
        return self.assert_capped(self.job.stdout, self.cap)


@rfm.simple_test
class RanksDivideTheShare(OneTaskIsCapped):
    descr = "Several ranks on one GPU each get their part of the step's share."
    kind = "ranks"
    num_tasks = 2
    num_tasks_per_node = 2

    @run_after("setup")
    def skip_without_process_caps(self):
        self.skip_if(
            self.site.layers in ("driver", "driver,view"), "the driver layer alone does not divide a share"
        )


@rfm.simple_test
class OptOutFollowsThePolicy(FrameworkTest):
    descr = "--shardguard=off lifts the cap, unless the site has allow_off=no."
    kind = "optout"

    @run_before("run")
    def prepare(self):
        self.cap = self.site.cap(self.site.shards)
        self.fill(self.site.shards, self.cap, 1.25 * self.cap, "--shardguard=off")

    @sanity_function
    def the_cap_is_as_allowed(self):
        if self.site.allow_off:
            return self.assert_satisfied("a task that opted out")
        return self.assert_capped(self.job.stdout, self.cap)


@rfm.simple_test
class NeighbourSurvives(FrameworkTest):
    descr = "While a greedy step holds all that it can get, another on the same GPU gets its own share."
    kind = "neighbour"

    @run_before("run")
    def prepare(self):
        site = self.site
        self.cap, rest = site.cap(site.shards), site.shards_per_gpu - site.shards
        greedy = [self.job.launcher.run_command(self.job), *self.step_options(site.shards), self.executable]
        greedy += [*self.fill_options(self.cap, site.gpu_memory_mib), "--hold-until=released"]
        self.prerun_cmds = [
            " ".join(greedy) + " >greedy.out &",
            "while ! grep -qs fill: greedy.out && kill -0 $! 2>/dev/null; do sleep 0.2; done",
        ]
        self.fill(rest, site.cap(rest), ENOUGH * site.cap(rest))
        self.postrun_cmds = ["touch released", "wait"]

    @sanity_function
    def both_got_their_share(self):
        self.assert_satisfied("the neighbour").evaluate()
        return self.assert_capped("greedy.out", self.cap)
