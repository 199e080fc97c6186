"""A real sshd with pam_slurm_adopt, on loopback, in a mount namespace where it has files of its own in /etc.

The packages are unpacked into the tests' cache. Installing them would start a server on every address.
"""

import contextlib
import pwd
import re
import subprocess

from shardguard.sandbox.cluster import free_ports
from tests.cluster.shorthand import slurm_release
from tests.helpers import debs
from tests.helpers.clusters import wait_for
from tests.helpers.prepared import prepared

PACKAGES = ("openssh-server", "openssh-client", "openssh-sftp-server", "libpam-slurm-adopt", "zsh")
# Under auth/slurm, /run is already the sandbox's own.
ENTER = """
[ "$1" = slurm ] || mount -t tmpfs -o mode=755 tmpfs /run
mkdir -p /run/sshd
for name in pam.d passwd profile.d; do mount --bind "$0/$name" /etc/$name; done
shift
exec "$@"
"""


def _unpack(folder):
    folder.mkdir()
    apt = ["apt-get", "-qq", "-oAPT::Sandbox::User=root"]
    plan = subprocess.check_output([*apt, "-s", "install", "--no-install-recommends", *PACKAGES], text=True)
    lacking = re.findall(r"^Inst ((?:lib|openssh-)\S+) \(", plan, re.MULTILINE)
    subprocess.run([*apt, "download", *{*PACKAGES, *lacking}], cwd=folder, check=True)
    debs.extract(folder)


class Sshd:
    """Logs the cluster's user in to its node n1, with bash and with the shipped script in /etc/profile.d."""

    def __init__(self, cluster):
        self.cluster = cluster
        self._root = prepared("login-{}.{}".format(*slurm_release()), _unpack)
        self.script = cluster.installation.prefix / "share/shardguard/shardguard-login.sh"
        self.zsh = self._find("bin/zsh")
        self._folder = cluster.folder / "sshd"
        self.bashrc = self._folder / "home/.bashrc"
        (self._port,) = free_ports(1)
        self._env = {"LD_LIBRARY_PATH": debs.library_path(self._root)}

    def _find(self, name):
        return next(self._root.glob(f"**/{name}"))

    def _lay_out(self):
        folder, cluster = self._folder, self.cluster
        for name in ("", "pam.d", "profile.d", "home"):
            (folder / name).mkdir()
            (folder / name).chmod(0o755)
        (folder / "profile.d/shardguard.sh").symlink_to(self.script)
        # As on EL, where every bash reads /etc/profile.d, also the one that runs scp.
        self.bashrc.write_text(". /etc/profile.d/shardguard.sh\n")
        for name in ("host_key", "key"):
            keygen = [self._find("bin/ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", folder / name]
            subprocess.run(keygen, env=self._env, check=True)
        (folder / "known_hosts").write_text(
            f"[127.0.0.1]:{self._port} {(folder / 'host_key.pub').read_text()}"
        )
        user = pwd.getpwnam(cluster.user)
        (folder / "passwd").write_text(
            "root:x:0:0::/root:/bin/sh\nsshd:x:499:65534::/run/sshd:/bin/false\n"
            f"{user.pw_name}:x:{user.pw_uid}:{user.pw_gid}::{folder}/home:/bin/bash\n"
        )
        adopt = f"{self._find('pam_slurm_adopt.so')} nodename=n1 action_no_jobs=ignore join_container=false"
        permits = "".join(f"{kind} required pam_permit.so\n" for kind in ("auth", "account", "session"))
        (folder / "pam.d/sshd").write_text(f"{permits}account required {adopt}\n")
        settings = {
            "ListenAddress": f"127.0.0.1:{self._port}",
            "HostKey": folder / "host_key",
            "AuthorizedKeysFile": folder / "key.pub",
            "AuthenticationMethods": "publickey",
            "AllowUsers": cluster.user,
            "StrictModes": "no",
            "UsePAM": "yes",
            "PidFile": "none",
            "PrintLastLog": "no",
            "PrintMotd": "no",
            "Subsystem": f"sftp {self._find('openssh/sftp-server')}",
            "SetEnv": f"SLURM_CONF={cluster.etc}/slurm.conf PATH={self._root}/usr/bin:/usr/bin:/bin "
            f"LD_LIBRARY_PATH={cluster.gpus.folder}:{self._env['LD_LIBRARY_PATH']}",
        }
        for part in ("session", "auth"):  # programs of their own in later releases
            settings.update({f"Sshd{part}Path": path for path in self._root.glob(f"**/sshd-{part}")})
        (folder / "config").write_text("".join(f"{key} {value}\n" for key, value in settings.items()))

    @contextlib.contextmanager
    def running(self):
        self._lay_out()
        log = self._folder / "log"
        log.touch()
        inside = ["unshare", "--mount", "sh", "-ec", ENTER, self._folder, self.cluster.auth]
        command = [self._find("sbin/sshd"), "-D", "-f", self._folder / "config", "-E", log]
        server = self.cluster.popen(*inside, *command, user="root", env=self._env)
        try:
            wait_for(lambda: "Server listening" in log.read_text() or server.poll() is not None)
            assert server.poll() is None, log.read_text() + server.stderr.read()
            yield self
        finally:
            server.terminate()
            server.wait()

    def client(self, name, *arguments):
        """The command line of ssh or scp, to be run as root. The node is called n1."""
        options = {
            "HostName": "127.0.0.1",
            "Port": self._port,
            "User": self.cluster.user,
            "IdentityFile": self._folder / "key",
            "IdentityAgent": "none",
            "UserKnownHostsFile": self._folder / "known_hosts",
            "BatchMode": "yes",
            "LogLevel": "error",
        }
        flags = [f"-o{key}={value}" for key, value in options.items()]
        own_ssh = ["-S", self._find("bin/ssh")] * (name == "scp")
        environment = [f"{key}={value}" for key, value in self._env.items()]
        return [
            "env",
            *environment,
            self._find(f"bin/{name}"),
            "-F",
            "/dev/null",
            *own_ssh,
            *flags,
            *arguments,
        ]

    def run(self, name, *arguments):
        result = self.cluster.run(*self.client(name, *arguments), user="root")
        assert result.returncode == 0, result.stderr + (self._folder / "log").read_text()
        return result
