"""Hosts made of namespaces: each has its own name, network, processes, mounts, /tmp and /dev/shm."""

import os
import select
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
CONTROLLERS = ("memory", "freezer")
# Slurm enforces memory here through version 1 cgroups. With version 2 the lab runs without enforcement.
HAS_CGROUPS = all((CGROUPS / name / "cgroup.procs").exists() for name in CONTROLLERS)
_NAMESPACES = ["--net", "--uts", "--ipc", "--mount", "--pid", "--cgroup"]

_INIT = """
name=$1 own=$2 etc=$3; shift 3
hostname "$name"
ip link set lo up
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /sys/fs/cgroup
for controller; do
    mkdir "/sys/fs/cgroup/$controller"
    mount -t cgroup -o "$controller" cgroup "/sys/fs/cgroup/$controller"
done
for file in hosts passwd group; do mount --bind "$etc/$file" "/etc/$file"; done
[ ! -e /etc/resolv.conf ] || mount --bind /dev/null /etc/resolv.conf
mount -t tmpfs tmpfs /dev/shm
mount --bind "$own/tmp" /tmp
touch "$own/up"
while true; do sleep 86400 & wait; done  # the first process adopts orphans, and must reap them
"""


def wait_until(condition, what, deadline=60, pause=0.05):
    give_up = time.monotonic() + deadline
    while not (value := condition()):
        if time.monotonic() > give_up:
            raise TimeoutError(f"waited {deadline} s for {what() if callable(what) else what}")
        time.sleep(pause)
    return value


class Host:
    def __init__(self, lab_directory, name):
        self.name = name
        self.directory = lab_directory / "hosts" / name
        self.tmp = self.directory / "tmp"
        self._etc = lab_directory / "etc"

    @property
    def pid(self):
        return int((self.directory / "pid").read_text())

    @property
    def shared_memory(self):
        return Path(f"/proc/{self.pid}/root/dev/shm")

    def _cgroups(self):
        listed = self.directory / "cgroups"
        return listed.read_text().split() if listed.exists() else []

    def _in_cgroups(self, argv):
        script = 'while [ "$1" != -- ]; do echo $$ > "$1/cgroup.procs"; shift; done; shift; exec "$@"'
        return ["sh", "-ec", script, "sh", *self._cgroups(), "--", *map(str, argv)]

    def boot(self):
        self.tmp.mkdir(parents=True, exist_ok=True)
        self.tmp.chmod(0o1777)
        (self.directory / "up").unlink(missing_ok=True)
        controllers = CONTROLLERS if HAS_CGROUPS else ()
        ours = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
        branch = f"{self._etc.parent.name}-{self.name}"
        groups = [CGROUPS / name / ours[name].lstrip("/") / branch for name in controllers]
        for group in groups:
            group.mkdir(exist_ok=True)
        (self.directory / "cgroups").write_text("\n".join(map(str, groups)))
        unshare = ["unshare", *_NAMESPACES, "--fork", "--mount-proc", "bash", "-ec", _INIT, "init"]
        log = self.directory / "init.log"
        with log.open("w") as stream:
            argv = self._in_cgroups([*unshare, self.name, self.directory, self._etc, *controllers])
            outer = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=stream, stderr=stream, start_new_session=True
            )
        try:
            wait_until(
                lambda: (self.directory / "up").exists() or outer.poll() is not None,
                f"{self.name} to boot",
                pause=0.01,
            )
        except BaseException:  # its pid is not on record yet, so `halt` could not end it
            os.killpg(outer.pid, signal.SIGKILL)
            raise
        if outer.returncode is not None:
            raise RuntimeError(f"{self.name} did not boot: {log.read_text()}")
        (self.directory / "pid").write_text(Path(f"/proc/{outer.pid}/task/{outer.pid}/children").read_text())

    def enter(self, argv):
        return self._in_cgroups(["nsenter", f"--target={self.pid}", *_NAMESPACES, *argv])

    def root(self, *argv, check=True):
        environ = os.environ | {"SLURM_CONF": str(self._etc / "slurm.conf")}
        done = subprocess.run(self.enter(argv), env=environ, capture_output=True, text=True, timeout=60)
        if check and done.returncode:
            raise RuntimeError(f"{self.name}: {argv}: {done.stdout}{done.stderr}")
        return done.stdout

    def shell(self, script):
        return self.root("sh", "-ec", script)

    def processes(self, uid):
        """Command lines, by pid inside the host."""
        rows = self.root("ps", "-ww", "-o", "pid=,stat=,args=", "-u", str(uid), check=False).splitlines()
        return {int(pid): args for pid, state, args in (row.split(None, 2) for row in rows) if state[0] != "Z"}

    def halt(self):
        """Ending a host's first process ends all of them."""
        with suppress(FileNotFoundError, ProcessLookupError):
            handle = os.pidfd_open(self.pid)
            if str(self.directory) in Path(f"/proc/{self.pid}/cmdline").read_text():
                signal.pidfd_send_signal(handle, signal.SIGKILL)
                select.select([handle], [], [], 20)
            os.close(handle)
        for group in self._cgroups():
            wait_until(lambda group=group: _removed(group), f"{group} to empty", deadline=20)


def _removed(group):
    with suppress(OSError):
        for directory, _, _ in os.walk(group, topdown=False):
            os.rmdir(directory)
    return not os.path.exists(group)
