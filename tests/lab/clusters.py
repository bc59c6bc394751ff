"""A second Slurm cluster, "other", on the lab's last two nodes. A real slurmdbd joins it to the first."""

import re
import shutil
from contextlib import ExitStack, contextmanager

from tests.lab import sites
from tests.lab.hosts import wait_until

PROGRAMS = ("slurmdbd", "mariadbd", "mariadb-install-db")
_DBD = """AuthInfo=socket={lab}/munge/socket
DbdHost=login
SlurmUser=root
PidFile={own}/slurmdbd.pid
LogFile={own}/slurmdbd.log
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
"""


def obstacle():
    missing = [name for name in PROGRAMS if not shutil.which(name)]
    return f"needs {', '.join(missing)}" if missing else None


def _listens(host, port):
    return bool(host.root("ss", "-Hltn", f"sport = :{port}").strip())


def _end(host, pid_file):
    pid = int(pid_file.read_text())
    host.root("kill", str(pid))
    wait_until(lambda: pid not in host.processes(0), f"the process of {pid_file} to end")


@contextmanager
def second_cluster(lab):
    own, login = lab.directory / "other", lab.login
    (own / "state").mkdir(parents=True)
    accounting = {
        "AccountingStorageType": "accounting_storage/slurmdbd",
        "AccountingStorageHost": "login",
        "AccountingStoragePass": "{lab}/munge/socket",
        "AccountingStorageEnforce": "limits,qos",
    }
    with ExitStack() as undo:
        undo.callback(shutil.rmtree, own)
        database = ["--no-defaults", f"--datadir={own}/db", "--user=root"]
        login.root("mariadb-install-db", *database, "--auth-root-authentication-method=normal", "--skip-test-db")
        files = f"--socket={own}/db.socket --pid-file={own}/db.pid"
        login.shell(f"mariadbd {' '.join(database)} {files} --bind-address=127.0.0.1 >{own}/db.log 2>&1 &")
        wait_until(lambda: _listens(login, 3306), lambda: (own / "db.log").read_text())
        undo.callback(_end, login, own / "db.pid")
        dbd = lab.conf.with_name("slurmdbd.conf")
        dbd.write_text(_DBD.format(lab=lab.directory, own=own))
        dbd.chmod(0o600)
        login.root("slurmdbd")
        wait_until(lambda: _listens(login, 6819), lambda: (own / "slurmdbd.log").read_text())
        undo.callback(_end, login, own / "slurmdbd.pid")
        undo.enter_context(sites.at(lab, sites.Site(accounting)))
        _start(lab, own, undo)
        wait_until(lambda: login.root("sinfo", "-Mother", "-ho", "%T", check=False).split()[-1:] == ["idle"], "other")
        login.root("sacctmgr", "-i", "add", "account", "all")
        login.root("sacctmgr", "-i", "add", "user", "owner", "account=all")
        yield


def _start(lab, own, undo):
    nodes = lab.nodes[-2:]
    conf = lab.conf.read_text().replace("ClusterName=lab", "ClusterName=other\nSlurmctldPort=7817\nSlurmdPort=7818")
    conf += f"FirstJobId={re.search(r'NEXT_JOB_ID *= (.+)', lab.login.root('scontrol', 'show', 'config'))[1]}\n"
    conf = conf.replace(f"{lab.directory}/state", f"{own}/state").replace(f"{lab.directory}/hosts/%n/", f"{own}/%n-")
    conf = re.sub(r"NodeName=\S+", f"NodeName={nodes[0].name},{nodes[1].name}", conf)
    # The two clusters' job ids would meet in one cgroup.
    conf = conf.replace("proctrack/cgroup", "proctrack/linuxproc").replace("task/cgroup", "task/none")
    (own / "slurm.conf").write_text(conf)
    for name in ("gres.conf", "cgroup.conf"):
        shutil.copy(lab.conf.with_name(name), own)
    there = ["env", f"SLURM_CONF={own}/slurm.conf"]
    lab.login.root(*there, "slurmctld", "-c")
    undo.callback(_end, lab.login, own / "state/slurmctld.pid")
    for node in nodes:
        (own / f"{node.name}-spool").mkdir()
        node.root(*there, "slurmd", "-c", "-N", node.name)
        undo.callback(_end, node, own / f"{node.name}-slurmd.pid")
