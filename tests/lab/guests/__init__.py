"""Real Slurm and real RDMA: two emulated machines, n1 and n2, each with a Soft-RoCE device.

Their only network is a socket between the two QEMU processes. They run the host's programs from a read-only
view of its root, and share one writable directory, /shared. They need no privilege on the host.
"""

import itertools
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

from tests.lab.hosts import wait_until

HERE = Path(__file__).parent
PROGRAMS = ("qemu-system-x86_64", "busybox", "cpio", "depmod", "rdma", "nft", "slurmd", "munged", "apt-get")
UCX_VARIABLE = "DASKSLURM_TEST_UCX"


def obstacle():
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        return f"the Soft-RoCE guests need {', '.join(missing)}; CONTRIBUTING.md lists the packages"
    if not Path(os.environ.get(UCX_VARIABLE, "/nowhere"), "bin/ucx_info").exists():
        return f"set {UCX_VARIABLE} to the prefix of a UCX with verbs"
    return None


def _output(*argv, **options):
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE, timeout=300, **options).stdout


class Guests:
    home = "/shared"

    def __init__(self, directory):
        self.directory = Path(directory)
        self.shared = self.directory / "shared"
        self._machines, self._orders = [], {}
        self._numbers = itertools.count()

    def _unpack_kernel(self):
        package = _output("apt-cache", "depends", "linux-image-amd64", text=True).split("Depends:")[1].split()[0]
        _output("apt-get", "-qq", "download", package, cwd=self.directory, stderr=subprocess.STDOUT)
        kernel = self.directory / "kernel"
        _output("dpkg", "-x", next(self.directory.glob("*.deb")), kernel)
        (version,) = os.listdir(kernel / "lib/modules")
        _output("depmod", "-b", kernel, version)
        initrd = self.directory / "initrd"
        (initrd / "modules").mkdir(parents=True)
        shutil.copy(shutil.which("busybox"), initrd)
        shutil.copy(HERE / "mount-root.sh", initrd / "init")
        wanted = ("virtio_pci", "9pnet_virtio", "9p", "overlay")
        steps = _output("modprobe", "-d", kernel, "-S", version, "--show-depends", "-a", *wanted, text=True)
        modules = dict.fromkeys(line.split()[1] for line in steps.splitlines() if line.startswith("insmod"))
        for order, module in enumerate(modules):
            shutil.copy(module, initrd / f"modules/{order:02}.ko")
        names = "\n".join(str(path.relative_to(initrd)) for path in sorted(initrd.rglob("*")))
        archive = _output("cpio", "--quiet", "-o", "-H", "newc", input=names.encode(), cwd=initrd)
        (self.directory / "initrd.cpio").write_bytes(archive)
        return kernel / f"boot/vmlinuz-{version}"

    @classmethod
    @contextmanager
    def running(cls):
        with tempfile.TemporaryDirectory(prefix="daskslurm-", dir="/var/tmp") as directory:
            os.chmod(directory, 0o755)
            guests = cls(directory)
            try:
                guests.up()
                yield guests
            finally:
                guests.down()

    def _prepare(self):
        self.shared.mkdir()
        self.shared.chmod(0o1777)
        for name in ("boot.sh", "slurm.conf"):
            shutil.copy(HERE / name, self.shared)
        (self.shared / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (self.shared / "munge.key").write_bytes(os.urandom(128))

    def _devices(self, number):
        return []

    def up(self):
        image = self._unpack_kernel()
        self._prepare()
        for number in (1, 2):
            self._boot(number, image)
        wait_until(lambda: len(list(self.shared.glob("up-n?"))) == 2, self._consoles, deadline=240)
        self.root("n1", 'until [ "$(sinfo -h -t idle -o %D)" = 2 ]; do sleep 1; done', deadline=120)

    def _consoles(self):
        return "the guests:\n" + "\n".join(path.read_text() for path in self.directory.glob("console-*"))

    def _boot(self, number, image):
        parameters = f"console=ttyS0 quiet panic=-1 mitigations=off NUMBER={number} KERNEL={image.parents[1]}"
        argv = [
            *("qemu-system-x86_64", "-accel", "tcg", "-cpu", "Nehalem", "-m", "3G"),
            *("-nodefaults", "-display", "none", "-no-reboot"),
            *("-kernel", image, "-initrd", "initrd.cpio", "-append", parameters),
            *("-serial", f"file:console-{number}", "-serial", f"unix:orders-{number},server=on,wait=off"),
            *("-netdev", f"stream,id=wire,server={'on' if number == 1 else 'off'},addr.type=unix,addr.path=wire"),
            *("-device", f"virtio-net-pci,netdev=wire,mac=52:54:00:00:00:0{number},romfile="),
            *("-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"),
            *("-virtfs", "local,path=shared,mount_tag=shared,security_model=none"),
            *self._devices(number),
        ]
        self._machines.append(subprocess.Popen(argv, cwd=self.directory, stdin=subprocess.DEVNULL))
        orders = self.directory / f"orders-{number}"
        wait_until(lambda: orders.exists() and (self.directory / "wire").exists(), "QEMU to start")
        self._orders[f"n{number}"] = socket.socket(socket.AF_UNIX)
        self._orders[f"n{number}"].connect(str(orders))

    def root(self, node, script, deadline=120):
        """Run a bash script in /shared, and return its output."""
        order = self.shared / f"order-{next(self._numbers)}"
        order.write_text(script)
        self._orders[node].sendall(f"{order.name}\n".encode())
        done, output = order.with_suffix(".status"), order.with_suffix(".out")
        status = wait_until(lambda: done.exists() and done.read_text(), f"{node} to run {script}", deadline, pause=0.2)
        assert status == "0\n", output.read_text()
        return output.read_text()

    def down(self):
        for connection in self._orders.values():
            connection.close()
        for machine in self._machines:
            machine.kill()
            machine.wait(30)


class CentreGuests(Guests):
    """Guests with Slurm on version 2 cgroups, and with the owner's home on NFS, which n1 serves and both mount."""

    home = "/nfs/owner"
    home_on_server = "/export/owner"  # Reading here, on n1, refreshes neither client's cache.
    SLURM: ClassVar = {
        "proctrack/linuxproc": "proctrack/cgroup",
        "task/none": "task/cgroup",
        "CR_CPU": "CR_CPU_Memory\nDefMemPerNode=2400",
    }

    def _prepare(self):
        super()._prepare()
        for name in ("centre.sh", "cgroup.conf"):
            shutil.copy(HERE / name, self.shared)
        conf = (HERE / "slurm.conf").read_text()
        for old, new in self.SLURM.items():
            conf = conf.replace(old, new)
        (self.shared / "slurm.conf").write_text(conf)
        (self.shared / "python").symlink_to(sys.prefix)
        # The server's programs are only unpacked, so the host gains no service.
        server = self.directory / "nfs"
        server.mkdir()
        _output("apt-get", "-qq", "download", "nfs-kernel-server", "libwrap0", cwd=server, stderr=subprocess.STDOUT)
        for package in list(server.glob("*.deb")):
            _output("dpkg", "-x", package, server)
        with open(self.directory / "disk", "wb") as disk:
            disk.truncate(4 * 2**30)

    def _devices(self, number):
        python = f"local,path={sys.prefix},mount_tag=python,security_model=none,readonly=on"
        return ["-virtfs", python, *["-drive", "file=disk,format=raw,if=virtio,cache=unsafe"] * (number == 1)]
