"""A cluster whose real slurmdbd and MariaDB record the simulated GPUs' use, through Slurm's NVML plugin.

Only Debian 13 has that plugin here. Elsewhere Slurm samples no GPU memory.
"""

import subprocess
from pathlib import Path

from shardguard.sandbox.cluster import free_ports
from shardguard.sandbox.config import Layout
from tests.helpers.clusters import TestCluster, wait_for
from tests.helpers.simgpu import SimulatedGpus
from tests.site.accounting import programs
from tests.site.monitor.actors import Watch

# Each node's GPUs: the type, the shards and the MiB.
NODES = ([("a100", 8, 40960)] * 4, [("a100", 8, 40960)] * 4, [("t4", 4, 16384)] * 2)
ACCOUNTS = {"nobody": "physics", "daemon": "biology"}  # by user


class AccountingCluster(TestCluster):
    """Slurm samples each second. Each node has simulated GPUs of its own, in `machines`.

    In a job, `take-gpu-memory` is on PATH. `dbd_conf` adds settings to slurmdbd.conf.
    """

    def __init__(
        self, installation, settings="", nodes=NODES, slurm_conf=None, dbd_conf=None, context_mib=0, **options
    ):
        self._usr = programs.usr()
        (self._lib,) = self._usr.glob("lib/*-linux-gnu")
        (self._dbd_port,) = free_ports(1)
        self._plugin_dir = f"/usr/lib/{self._lib.name}/slurm-wlm:{self._lib}/slurm-wlm"
        self._dbd_conf = dbd_conf or {}
        layouts = [Layout.of([gpu[:2] for gpu in gpus]) for gpus in nodes]
        super().__init__(installation, settings, layouts=layouts, **options)
        self.machines = {
            name: SimulatedGpus(
                self.folder / f"gpus-{name}", [gpu[2] for gpu in gpus], context_mib=context_mib
            )
            for name, gpus in zip(self.nodes, nodes)
        }
        for gpus in self.machines.values():
            gpus.set_busy({})
        own = f"{self.folder}/gpus-$SLURMD_NODENAME"
        exports = f"echo export LD_LIBRARY_PATH={own}\necho export PATH={own}:$PATH\n"
        self._write("bin/task-prolog", f"#!/bin/sh\n{exports}", 0o755)
        self.slurm_conf = {
            "PluginDir": self._plugin_dir,
            "TaskProlog": f"{self.folder}/bin/task-prolog",
            "AccountingStorageType": "accounting_storage/slurmdbd",
            "AccountingStorageHost": "127.0.0.1",
            "AccountingStoragePort": self._dbd_port,
            "AccountingStoragePass": f"{self.folder}/munge/socket",
            "AccountingStorageTRES": "gres/gpu,gres/shard",
            "JobAcctGatherType": "jobacct_gather/linux",
            "JobAcctGatherFrequency": "task=1",
            **(slurm_conf or {}),
        }
        self.write_slurm_conf()

    def write_slurm_conf(self):
        super().write_slurm_conf()
        if programs.have_nvml_plugin():
            self._write("etc/gres.conf", "AutoDetect=nvml\n" + (self.etc / "gres.conf").read_text())

    def start_daemon(self, name):
        if name == "slurmctld" and not (self.folder / "mysql").exists():
            self._start_mariadb()
            self._start_slurmdbd()
        self._daemon_env = self.machines[name].env() if name in self.machines else {}
        super().start_daemon(name)

    def _start_mariadb(self):
        data, env = self.folder / "mysql", {"LD_LIBRARY_PATH": str(self._lib)}
        data.mkdir()
        # Without grant tables, it needs none of the system tables that take seconds to make.
        flags = ["--no-defaults", f"--basedir={self._usr}", f"--datadir={data}", f"--socket={data}/socket"]
        flags += ["--user=root", "--skip-networking", "--skip-grant-tables", "--innodb-use-native-aio=0"]
        flags += ["--innodb-flush-log-at-trx-commit=0", "--innodb-log-file-size=32M", "--debug-no-sync"]
        data.chmod(0o700)
        self._spawn("mariadbd", [f"{self._usr}/sbin/mariadbd", *flags], env)
        self._await("mariadbd", (data / "socket").exists)
        self.sql(next(self._usr.glob("share/*/m*_system_tables.sql")).read_text(), "mysql")

    def sql(self, statements, database="slurm_acct_db"):
        client = [self._usr / "bin/mariadb", "--no-defaults", f"--socket={self.folder}/mysql/socket", "-BN"]
        script = f"create database if not exists {database}; use {database};\n{statements}"
        env = {"LD_LIBRARY_PATH": str(self._lib)}
        return subprocess.run(
            client, input=script, env=env, text=True, check=True, stdout=subprocess.PIPE
        ).stdout

    def _start_slurmdbd(self):
        settings = {
            "AuthType": "auth/munge",
            "AuthInfo": f"socket={self.folder}/munge/socket",
            "DbdHost": "localhost",
            "DbdPort": self._dbd_port,
            "CommunicationParameters": "NoInAddrAny",
            "SlurmUser": "root",
            "PluginDir": self._plugin_dir,
            "PidFile": f"{self.folder}/spool/slurmdbd.pid",
            "LogFile": f"{self.folder}/log/slurmdbd.log",
            "StorageType": "accounting_storage/mysql",
            "StorageHost": "localhost",
            **self._dbd_conf,
        }
        self._write(
            "etc/slurmdbd.conf", "".join(f"{key}={value}\n" for key, value in settings.items()), 0o600
        )
        env = {"LD_LIBRARY_PATH": str(self._lib), "MYSQL_UNIX_PORT": f"{self.folder}/mysql/socket"}
        self._spawn("slurmdbd", [f"{self._usr}/sbin/slurmdbd", "-D"], env)
        listening = f" 0100007F:{self._dbd_port:04X} 00000000:0000 0A "
        self._await("slurmdbd", lambda: listening in Path("/proc/net/tcp").read_text())
        self.sacctmgr("add", "cluster", "sandbox")
        for user, account in ACCOUNTS.items():
            self.sacctmgr("add", "account", account)
            self.sacctmgr("add", "user", user, f"account={account}")

    def sacctmgr(self, *arguments):
        result = self.run("sacctmgr", "--immediate", *arguments, user="root")
        assert result.returncode == 0, result.stdout + result.stderr

    def watch(self, node):
        """Starts `shardguard watch` for a node, on that node's simulated GPUs."""
        self._gpu_env = self.machines[node].env()
        try:
            return Watch(self, f"--node={node}")
        finally:
            self._gpu_env = {}

    def submit(self, script, *arguments, **options):
        """Gives the id of a batch job, without waiting for it."""
        result = self.run("sbatch", "--parsable", *arguments, "--wrap", script, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def wait_until_recorded(self):
        """Until no job is left, and slurmdbd has the end of each."""
        listing = ["sacct", "--allusers", "-nP", "--starttime=now-1hour", "--format=JobIDRaw,State"]
        wait_for(lambda: not self.run("squeue", "-h", user="root").stdout, timeout=120)
        ended = {*self.run("squeue", "-h", "--states=all", "--format=%A", user="root").stdout.split()}

        def has_all():
            words = {*self.run(*listing, user="root").stdout.replace("|", " ").split()}
            return ended <= words and not {"RUNNING", "PENDING"} & words

        wait_for(has_all, timeout=60)


def hold(mib, seconds=4):
    """A shell command that holds so much of its first simulated GPU, for long enough to be sampled."""
    return f"sleep {seconds} | take-gpu-memory --hold {mib}"
