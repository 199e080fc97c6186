"""A QEMU machine without a network device. files/usr/local/sbin/test-shell runs commands in it."""

import contextlib
import json
import socket
import subprocess
import time
import uuid

from tests.site.node import image

BOOT_TIMEOUT = 1200


class Machine:
    def __init__(self, folder):
        self._folder = folder

    @contextlib.contextmanager
    def running(self):
        disk = self._folder / "disk"
        kernel, initrd = image.make(disk)
        flags = {
            "-machine": "q35",
            "-m": "3G",
            # The clock counts instructions, so timeouts mean what they would on a real but slow processor.
            "-icount": "shift=0",
            "-nic": "none",
            "-display": "none",
            "-kernel": kernel,
            "-initrd": initrd,
            "-append": "root=/dev/vda rw console=ttyS0 quiet mitigations=off",
            "-drive": f"file={disk},format=raw,if=virtio,cache=unsafe",
            "-serial": f"file:{self._folder}/console",
            "-chardev": f"socket,id=shell,path={self._folder}/shell,server=on,wait=off",
        }
        devices = ("virtio-rng-pci", "virtio-serial-pci", "virtserialport,chardev=shell,name=shell")
        words = [word for pair in (*flags.items(), *(("-device", one) for one in devices)) for word in pair]
        with subprocess.Popen(["qemu-system-x86_64", "-nodefaults", *words]) as qemu:
            try:
                self._await_boot(qemu=qemu)
                yield self
            finally:
                qemu.kill()

    def _await_boot(self, previous="", qemu=None):
        deadline = time.monotonic() + BOOT_TIMEOUT
        while time.monotonic() < deadline and not (qemu and qemu.poll() is not None):
            with contextlib.suppress(OSError):
                if self.sh("cat /proc/sys/kernel/random/boot_id", timeout=20) != previous:
                    return self.wait_for("sinfo -h -o %t | grep -qx idle", 600)
            time.sleep(2)
        raise AssertionError("it did not boot:\n" + (self._folder / "console").read_text(errors="replace"))

    def reboot(self):
        previous = self.sh("cat /proc/sys/kernel/random/boot_id; systemd-run -q --on-active=1 reboot")
        self._await_boot(previous)

    def run(self, script, user="root", timeout=900):
        """Runs a bash script, which stops at its first failure."""
        request = {"id": uuid.uuid4().hex, "script": script, "user": user}
        with socket.socket(socket.AF_UNIX) as line:
            line.settimeout(timeout)
            line.connect(str(self._folder / "shell"))
            line.sendall(json.dumps(request).encode() + b"\n")
            for text in line.makefile():
                if request["id"] in text:  # the others answer requests that timed out
                    return subprocess.CompletedProcess(script, *json.loads(text)["result"])
        raise ConnectionError("the machine has stopped")

    def sh(self, script, user="root", **options):
        """The standard output of a script that must succeed."""
        result = self.run(script, user, **options)
        assert result.returncode == 0, f"{script}\n{result.stdout}{result.stderr}"
        return result.stdout.strip()

    def wait_for(self, script, seconds=120):
        """Until the script succeeds, by the machine's clock."""
        loop = f"until {script}; do [ $SECONDS -lt {seconds} ] || exit; sleep 1; done"
        return self.sh(loop, timeout=20 * seconds)
