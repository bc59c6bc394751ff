"""Real Slurm on namespace hosts: a login host and some nodes, on two closed networks.

eth0 (10.77.0.x) is where host names resolve. ib0 (10.78.0.x) joins only the nodes, and is a veth too: its name
alone sets it apart. Memory is enforced; CPUs and GPUs are only declared.
"""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.lab.hosts import HAS_CGROUPS, Host, wait_until

# Tests that run at the same time each have an account, so that their jobs, processes and files can be told apart.
OWNERS = ("owner", "owner2", "owner3", "owner4")
ACCOUNTS = {"owner": 61001, "stranger": 61002, "owner2": 61003, "owner3": 61004, "owner4": 61005}
PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "nft", "unshare", "nsenter", "setpriv", "ps")


def obstacle():
    """Why the lab cannot run here, if it cannot."""
    if os.geteuid() != 0:
        return "the Slurm lab needs root, for its namespaces"
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        return f"the Slurm lab needs {', '.join(missing)}; CONTRIBUTING.md lists the packages"
    as_user = ["setpriv", "--reuid=61001", "--regid=61001", "--clear-groups"]
    argv = [*as_user, sys.executable, "-P", "-c", "import daskslurm"]
    if subprocess.run(argv, capture_output=True, cwd="/", timeout=60).returncode or sys.prefix.startswith("/tmp/"):
        return "lab jobs run as an ordinary user, so Python and daskslurm must be readable by all, outside /tmp"
    return None


class Lab:
    def __init__(self, directory):
        self.directory = Path(directory)
        self.conf = self.directory / "etc/slurm.conf"
        self.switch, self.login = Host(self.directory, "switch"), Host(self.directory, "login")

    @property
    def nodes(self):
        count = json.loads((self.directory / "etc/lab.json").read_text())["nodes"]
        return [self[f"node{number:02}"] for number in range(1, count + 1)]

    def __getitem__(self, name):
        return Host(self.directory, name)

    @classmethod
    @contextmanager
    def running(cls):
        # It is not under /tmp, since each host has its own. Slurm's sockets need a short path.
        lab = cls(tempfile.mkdtemp(prefix="daskslurm-", dir="/var/tmp"))
        try:
            lab.up()
            yield lab
        finally:
            lab.down()

    def new_directory(self):
        """An empty directory that every host and account can read."""
        directory = Path(tempfile.mkdtemp(dir=self.directory))
        directory.chmod(0o755)
        return directory

    def home(self, account="owner"):
        return self.directory / "home" / account

    def up(self, nodes=4, cpus=4, memory=4096, gpus=2):
        self.directory.mkdir(exist_ok=True)
        self.directory.chmod(0o755)
        for name in ("etc", "state", "munge", "dev", "home"):
            (self.directory / name).mkdir()
        self._write_etc(nodes, cpus, memory, gpus)
        self.switch.boot()
        self.switch.shell("for net in eth0 ib0; do ip link add br-$net type bridge; ip link set br-$net up; done")
        self.login.boot()
        self.plug(self.login, "eth0", "10.77.0.250")
        munge = self.directory / "munge"
        files = {
            "socket": "socket",
            "key-file": "key",
            "log-file": "log",
            "seed-file": "seed",
            "pid-file": "pid",
        }
        self.login.root("munged", "--force", *(f"--{option}={munge / name}" for option, name in files.items()))
        self.login.root("slurmctld", "-c")
        for node in self.nodes:
            self.boot(node)
        self.wait_idle()

    def boot(self, node):
        node.boot()
        (node.directory / "spool").mkdir(exist_ok=True)
        number = int(node.name.removeprefix("node"))
        self.plug(node, "eth0", f"10.77.0.{number}")
        self.plug(node, "ib0", f"10.78.0.{number}")
        node.root("slurmd", "-c", "-N", node.name)

    def restart(self):
        """After a change to the nodes in slurm.conf. It forgets every job."""
        self.login.root("scontrol", "shutdown")
        hosts = [self.login, *self.nodes]

        def daemons():
            return [line for host in hosts for line in host.processes(0).values() if re.match("slurm(?!dbd)", line)]

        wait_until(lambda: not daemons(), lambda: f"these to end: {daemons()}")
        self.login.root("slurmctld", "-c")
        for node in self.nodes:
            node.root("slurmd", "-c", "-N", node.name)
        self.wait_idle()

    def wait_idle(self):
        def states():
            return self.login.root("sinfo", "-hN", "-o", "%T").split()

        def all_idle():
            if set(now := states()) - {"idle", "completing", "unknown", "unknown*"}:
                for node in self.nodes:
                    self.login.root("scontrol", "update", f"nodename={node.name}", "state=resume", check=False)
            return set(now) == {"idle"}

        wait_until(all_idle, lambda: f"idle nodes, but they are {states()}", deadline=120, pause=0.1)

    def plug(self, host, network, address):
        far = f"{host.name}-{network}"
        self.switch.root("ip", "link", "delete", far, check=False)  # a halted host's may still be there
        pair = ["ip", "link", "add", network, "netns", str(host.pid), "type", "veth", "peer", "name", far]
        subprocess.run([*pair, "netns", str(self.switch.pid)], check=True, timeout=20)
        self.switch.root("ip", "link", "set", far, "master", f"br-{network}", "up")
        # A host that reboots keeps its hardware address, so that its neighbours' ARP caches stay right.
        mac = "02:00:" + socket.inet_aton(address).hex(":")
        host.shell(f"ip address add {address}/24 dev {network}; ip link set {network} address {mac} up")

    def _write_etc(self, nodes, cpus, memory, gpus):
        lab, etc = self.directory, self.directory / "etc"
        (etc / "lab.json").write_text(json.dumps({"nodes": nodes}))
        addresses = [f"10.77.0.{number} node{number:02}\n" for number in range(1, nodes + 1)]
        (etc / "hosts").write_text("127.0.0.1 localhost\n10.77.0.250 login\n" + "".join(addresses))
        passwd, group = Path("/etc/passwd").read_text(), Path("/etc/group").read_text()
        for name, uid in ACCOUNTS.items():
            # Not x: with no line in /etc/shadow, newer PAM refuses the su that Slurm runs for --export=NONE.
            passwd += f"{name}:*:{uid}:{uid}::{self.home(name)}:/bin/bash\n"
            group += f"{name}:x:{uid}:\n"
            self.home(name).mkdir()
            os.chown(self.home(name), uid, uid)
        (etc / "passwd").write_text(passwd)
        (etc / "group").write_text(group)
        (lab / "munge/key").write_bytes(os.urandom(128))
        (lab / "munge/key").chmod(0o600)
        for index in range(gpus):
            os.mknod(lab / f"dev/nvidia{index}", 0o20666, os.makedev(195, index))
        (etc / "gres.conf").write_text(f"Name=gpu File={lab}/dev/nvidia[0-{gpus - 1}]\n")
        (etc / "cgroup.conf").write_text(
            "CgroupPlugin=cgroup/v1\nConstrainRAMSpace=yes\nConstrainSwapSpace=yes\n" * HAS_CGROUPS
        )
        self.conf.write_text(
            (Path(__file__).parent / "slurm.conf")
            .read_text()
            .format(
                lab=lab,
                last=f"{nodes:02}",
                cpus=cpus,
                memory=memory,
                memory_per_cpu=memory // cpus,
                gpus=gpus,
                proctrack="cgroup" if HAS_CGROUPS else "linuxproc",
                task="cgroup" if HAS_CGROUPS else "none",
            )
        )

    def as_user(self, argv, account="owner", cwd=None, env=None, host=None):
        """A command line that runs `argv` on the login host, in a clean environment."""
        uid, home = ACCOUNTS[account], self.home(account)
        environ = {
            "SLURM_CONF": self.conf,
            "HOME": home,
            "USER": account,
            "LOGNAME": account,
            "SHELL": "/bin/bash",
            "LANG": "C.UTF-8",
            "TERM": "xterm",
            "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
        } | (env or {})
        become = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--init-groups"]
        variables = [f"{name}={value}" for name, value in environ.items()]
        return (host or self.login).enter([*become, "env", "-i", f"--chdir={cwd or home}", *variables, *argv])

    def down(self):
        if not (self.directory / "etc/lab.json").exists():
            return
        for host in (*self.nodes, self.login, self.switch):
            host.halt()
        shutil.rmtree(self.directory)
