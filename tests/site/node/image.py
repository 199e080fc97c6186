"""The disk of a production-like node: Debian 13, Slurm 24.11 and two simulated GPUs, with two releases."""

import os
import shutil
import subprocess
from pathlib import Path

from tests.helpers import chroots
from tests.helpers.simgpu import SimulatedGpus
from tests.site.compat import released

FILES = Path(__file__).parent / "files"
PACKAGES = (
    "linux-image-cloud-amd64 systemd-sysv dbus iproute2 procps curl python3 libpython3.13 openssh-server "
    "mariadb-server slurmd slurmctld slurmdbd slurm-client libpam-slurm-adopt"
)
PREPARE = f"""
export DEBIAN_FRONTEND=noninteractive
mirror=$(cut -d' ' -f2 /etc/apt/sources.list | head -1)
printf 'deb %s trixie contrib\\ndeb %s bookworm main\\n' $mirror $mirror >/etc/apt/sources.list.d/more.list
apt-get update -qq
apt-get install -y -qq --no-install-recommends {PACKAGES} >/dev/null
cd /tmp
# The plugin's package would bring NVIDIA's driver, and slurmdbd crashes with Debian 13's libmariadb3.
apt-get -qq -oAPT::Sandbox::User=root download slurm-wlm-nvml-plugin libmariadb3/bookworm
dpkg -x slurm-wlm-nvml-plugin_*.deb /
dpkg -x libmariadb3_*.deb /opt/libmariadb
rm -r ./*.deb /etc/apt/sources.list.d/more.list /var/lib/apt/lists/*
apt-get clean
useradd -m -s /bin/bash -p '*' trainer
su trainer -c 'ssh-keygen -q -t ed25519 -N "" -f ~/.ssh/id_ed25519 && cp ~/.ssh/*.pub ~/.ssh/authorized_keys'
echo "n1 $(cat /etc/ssh/ssh_host_ed25519_key.pub)" >/etc/ssh/ssh_known_hosts
echo 'account required pam_slurm_adopt.so' >>/etc/pam.d/sshd
touch /prepared
"""
CONFIGURE = """
head -c 64 /dev/urandom >/etc/slurm/slurm.key
cp /etc/slurm/slurm.key /etc/slurm-controller/
: >/etc/slurm-controller/plugstack.conf
chown slurm: /etc/slurm*/slurm.key /etc/slurm-controller/slurmdbd.conf
chmod 600 /etc/slurm*/slurm.key /etc/slurm-controller/slurmdbd.conf
ln -sf /var/lib/simgpu/nvidia-smi /var/lib/simgpu/take-gpu-memory /usr/local/bin/
ldconfig
printf '127.0.0.1 localhost\\n127.0.0.2 n1\\n' >/etc/hosts
systemctl -q enable test-shell loopback
systemctl -q mask munge apt-daily.timer apt-daily-upgrade.timer
"""
BUILD = """
command -v make >/dev/null || apt-get install -y -qq make >/dev/null
cd /srv/node/present && tools/setup.sh binutils dpkg-dev
rm -rf /srv/node/built && mkdir /srv/node/built
for name in released present; do
    cd /srv/node/$name
    make -s deb DIST=/srv/node/built >/dev/null
    mv /srv/node/built/shardguard_*.deb /srv/node/built/$name.deb
    make -s install DESTDIR=/srv/node/built/$name >/dev/null
done
"""


def _build(target):
    """Each of `released` and `present`, as a deb and as a tree for /usr/local.

    The machine is too slow to compile, so a chroot does.
    """
    root = chroots.make("trixie")
    shutil.rmtree(root / "srv/node/released", ignore_errors=True)
    shutil.copytree(released.source(), root / "srv/node/released", ignore=shutil.ignore_patterns("build"))
    chroots.copy_checkout(root, "/srv/node/present")
    chroots.run(root, BUILD, check=True)
    shutil.rmtree(target)
    shutil.move(root / "srv/node/built", target)


def _add_gpus(folder):
    shutil.rmtree(folder, ignore_errors=True)
    gpus = SimulatedGpus(folder, [16384] * 2, context_mib=300, names=["NVIDIA A100"] * 2)
    gpus.obey_device_cgroups(Path("/dev"))


def make(disk):
    """Writes the disk, and gives the kernel and the initial RAM disk that boot it."""
    root = chroots.make("trixie", "node")
    if not (root / "prepared").exists():
        chroots.run(root, PREPARE, check=True)
    umask = os.umask(0o022)
    try:
        for path in filter(Path.is_file, FILES.rglob("*")):
            (root / path.relative_to(FILES)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, root / path.relative_to(FILES))
        _build(root / "srv")
        _add_gpus(root / "var/lib/simgpu")
        chroots.run(root, CONFIGURE, check=True)
    finally:
        os.umask(umask)
    (root / "usr/sbin/policy-rc.d").unlink(missing_ok=True)  # here packages do start their services
    subprocess.run(["mkfs.ext4", "-q", "-F", "-d", root, disk, "4G"], check=True, stdout=subprocess.DEVNULL)
    return next(root.glob("boot/vmlinuz-*")), next(root.glob("boot/initrd.img-*"))
