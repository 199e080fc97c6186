"""A cluster of one node whose gres.conf names the simulated kernel's own device files."""

import json

from shardguard.sandbox.config import Layout
from tests.cluster.shorthand import slurm_release
from tests.helpers import cgroups
from tests.helpers.clusters import TestCluster
from tests.site.vendors import plugins

MIB = 1 << 20
SETTINGS = "on_error=fail"


class Node(TestCluster):
    """`detect` is the value of AutoDetect=. A `constrained` one is started by `cgroups.constrained`."""

    def __init__(
        self, installation, gres, lines, gpus=None, detect=None, constrained=False, settings=SETTINGS
    ):
        conf, env = dict(cgroups.SLURM_CONF if constrained else {}), {}
        if slurm_release() >= (23, 11):
            conf["SelectTypeParameters"] = "CR_Core,MULTIPLE_SHARING_GRES_PJ"
        if detect:
            libraries, conf["PluginDir"] = plugins.unpacked(detect)
            env = {} if gpus else {"LD_LIBRARY_PATH": str(libraries)}
        layout = Layout(gres, (*[f"AutoDetect={detect}"] * bool(detect), *lines))
        super().__init__(installation, settings, gpus, [layout], env, slurm_conf=conf)

    def write_slurm_conf(self):
        super().write_slurm_conf()
        self._write("etc/gres.conf", "".join(f"{line}\n" for line in self.nodes["n1"].lines))

    def report(self, *arguments):
        """A command's JSON, as root gets it."""
        result = self.run(self.installation.command, *arguments, "--json", user="root")
        assert "Traceback" not in result.stderr, result.stderr
        return json.loads(result.stdout)

    def findings(self):
        return "\n".join(f"{one['level']}: {one['message']}" for one in self.report("check")["checks"])

    def uses(self):
        """{job: (its GPU's index, the MiB that it uses, those of its budget, whether it is over)}"""

        def mib(size):
            return None if size is None else size // MIB

        return {
            use["id"]: (gpu["index"], mib(use["used_bytes"]), mib(use["budget_bytes"]), use["over"])
            for gpu in self.report("status")["gpus"]
            for use in gpu["jobs"]
        }
