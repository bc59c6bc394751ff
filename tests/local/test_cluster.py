"""`Cluster(local=True)`, and what `Cluster` refuses before anything starts."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
from distributed import Client, Security

import daskslurm
from daskslurm.client import watch
from daskslurm.comm import authentication
from daskslurm.rundir import names
from daskslurm.rundir.paths import JobDirectory
from daskslurm.rundir.records import Claim, Outcome, Ready
from tests.lab.hosts import wait_until
from tests.local.program import PROGRAM, run

pytestmark = pytest.mark.usefixtures("home")
SMALL = {"local": True, "device": "cpu", "workers_per_node": 1}


def state(job):
    return json.loads(run("status", job, "--json").stdout)["state"]


def test_closing_stops_it_and_a_second_object_does_not():
    with daskslurm.Cluster(name="été", **SMALL) as cluster:
        with daskslurm.Cluster.from_name("été") as other:
            assert other.job_id == cluster.job_id and other.name == "été"
        with daskslurm.Cluster(name="été", **SMALL):
            pass
        with pytest.warns(UserWarning, match="local=True, not False"):
            daskslurm.Cluster(name="été", nodes=4).__exit__()
        assert cluster.get_client().submit(os.getpid).result() != os.getpid() and not cluster.ending()
        cluster.scale(1)
        with pytest.raises(daskslurm.DaskSlurmError, match="keeps the size"):
            cluster.scale(2)
    status = json.loads(run("status", "été", "--json").stdout)
    assert (status["state"], status["usage"]["tasks"], status["usage"]["sbatch_flags"]) == ("ended", 1, None)
    assert not os.path.exists(f"/proc/{cluster.job_id.rpartition('-')[2]}")


def test_an_object_that_is_to_leave_it_running_does_so_beside_an_owner():
    keeping = daskslurm.Cluster(name="ocean", shutdown_on_close=False, **SMALL)
    with daskslurm.Cluster(name="ocean", shutdown_on_close=True, **SMALL) as owner:
        keeping.close()
        assert state("ocean") == "running" and not owner.ending()
    assert state("ocean") == "ended"


def test_a_client_that_cannot_close_does_not_keep_it(monkeypatch):
    def interrupted():
        raise KeyboardInterrupt

    cluster = daskslurm.Cluster(**SMALL)
    with cluster.get_client() as client, monkeypatch.context() as patch:
        patch.setattr(client, "close", interrupted)
        with pytest.raises(KeyboardInterrupt):
            cluster.close()
        assert state(cluster.job_id) == "ended"


def test_an_asynchronous_client_waits_for_workers_without_blocking():
    async def wait(cluster):
        async with Client(cluster, asynchronous=True) as client:
            await client.wait_for_workers(1)
            with pytest.raises(TimeoutError) as error:
                await asyncio.wait_for(client.wait_for_workers(2, timeout=60), 0.5)
            assert "workers" not in str(error.value)  # which the blocking wait would say, after a minute

    with daskslurm.Cluster(**SMALL) as cluster:
        asyncio.run(wait(cluster))
        assert cluster.get_client().wait_for_workers(1) is None


def test_tls_with_a_certificate_that_only_the_client_is_given(tmp_path):
    pem = str(tmp_path / "tls.pem")
    make = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=dask",
        "-keyout",
        pem,
        "-out",
        pem,
    ]
    subprocess.run(make, check=True, capture_output=True, timeout=60)
    keys = ("ca-file", "scheduler.cert", "worker.cert", "client.cert")
    with daskslurm.Cluster(security="tls", set=[f"distributed.comm.tls.{key}={pem}" for key in keys], **SMALL) as one:
        with pytest.raises(daskslurm.DaskSlurmError, match="no certificate"):
            one.wait_for_workers(1)
        with Client(one, security=Security(tls_ca_file=pem, tls_client_cert=pem)) as client:
            client.wait_for_workers(1, timeout=30)
            assert "1 worker" in repr(one)


def test_an_earlier_run_at_the_same_address_does_not_end_a_client(home):
    runs = [JobDirectory.of("lab", job).new_run() for job in ("1", "2")]
    with daskslurm.Cluster(**SMALL) as cluster:
        address = cluster.scheduler_address.replace("127.0.0.1", "localhost")  # of which there is no record yet
        authentication.tunnels[address.partition("://")[2]] = cluster.scheduler_address.partition("://")[2]
        ready = Ready(address, "id", "file", "n1", 1, "T", "tcp", 1)
        runs[0].write(ready)
        runs[0].write(Outcome(0, "stopped"))
        with Client(address) as client:
            watching = watch.watch(address)
            time.sleep(1.5)
            assert client.status == "running" and not watching.run
            runs[1].write(ready)
            wait_until(lambda: watching.run == runs[1], "the new run to be found")


def test_connect_suggests_a_tunnel_only_if_the_scheduler_is_out_of_reach(monkeypatch):
    with daskslurm.Cluster(**SMALL) as cluster, socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(daskslurm.DaskSlurmError) as unreachable:
            daskslurm.connect(cluster.job_id, timeout=2, via=f"127.0.0.1:{unused.getsockname()[1]}")
        with monkeypatch.context() as patch, pytest.raises(daskslurm.DaskSlurmError) as refused:
            patch.setattr(authentication, "owner_key", lambda: bytes(32))
            daskslurm.connect(cluster.job_id, timeout=30)
    assert "ssh -L" in unreachable.value.fix
    assert "Connect as the account" in refused.value.cause and not refused.value.fix


def test_a_failure_raises_its_cause_and_frees_the_name():
    dead = subprocess.run([sys.executable, "-c", "import os; print(os.getpid())"], capture_output=True, timeout=60)
    names.take("ocean", 1, Claim(host=socket.gethostname(), pid=int(dead.stdout)))  # killed as it submitted
    with pytest.raises(daskslurm.DaskSlurmError, match="min-nodes is 2"):
        daskslurm.Cluster(name="ocean", min_nodes=2, **SMALL)
    assert names.latest("ocean") == (2, Claim())
    with pytest.raises(daskslurm.DaskSlurmError, match="cannot import absent"):
        daskslurm.Cluster(name="ocean", preload="absent", **SMALL)


def test_old_names_are_pruned(home):
    for name in ("old", "new"):
        names.take(name, 1, Claim("lab", "7"))
    os.utime(home / "_names/old/1.json", (0, time.time() - 31 * 86400))
    names.prune()
    assert os.listdir(home / "_names") == ["new"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"name": "4711"}, "begin with a letter"),
        ({"name": "a/../b"}, "letters, digits"),
        ({"name": "local-host-1"}, "not with"),
        ({"allocation": "current"}, "in no Slurm job"),
        ({"allocation": "mine"}, 'use "current"'),
        ({"allocation": 7, "nodes": 2}, "nodes would have no effect"),
        ({"allocation": 7, "local": True}, "both"),
        ({"local": True, "Mem-Per-CPU": "2G"}, "mem_per_cpu would have no effect"),
        ({"mem-per-cpu": "2G", "mem_per_cpu": "1G"}, "are the same option"),
        ({"shutdown_on_close": "perhaps"}, "true or false"),
        ({"asynchronous": True}, "running event loop"),
    ],
)
def test_bad_keywords(home, options, cause):
    with pytest.raises(daskslurm.DaskSlurmError, match=cause) as error:
        daskslurm.Cluster(**options)
    assert error.value.status == 2 and not list(home.iterdir())


HOLDER = """
import daskslurm, sys
cluster = daskslurm.Cluster(name="x", local=True, device="cpu", workers_per_node=1)
print(cluster.job_id, flush=True)
sys.stdin.readline()
print(cluster.get_client().submit(abs, -7).result())
"""


CLIENT = "import daskslurm, distributed, sys; c = {}; print(flush=True); input(); print(c.submit(abs, -7).result())"


@pytest.mark.parametrize(
    ("second", "killed"),
    [
        ([sys.executable, "-c", HOLDER], False),
        ([sys.executable, "-c", CLIENT.format("daskslurm.connect('x')")], True),
        ([PROGRAM, "run", "x", "--", sys.executable, "-c", CLIENT.format("distributed.Client()")], False),
    ],
    ids=["Cluster", "connect", "run"],
)
def test_a_shared_cluster_ends_with_its_last_holder(second, killed):
    def start(argv):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        holder = stack.enter_context(subprocess.Popen(argv, text=True, **pipes))
        stack.callback(holder.kill)
        assert holder.stdout.readline(), holder.stderr.read()
        return holder

    with ExitStack() as stack:
        first, second = start([sys.executable, "-c", HOLDER]), start(second)
        if killed:
            first.kill()
            time.sleep(2)
            assert state("x") == "running"
            second.kill()
        else:
            assert "so it goes on" in first.communicate("\n", timeout=60)[1]
            assert second.communicate("\n", timeout=60)[0] == "7\n"
    wait_until(lambda: state("x") == "ended", "the cluster to end")
    assert "its owner and its last user have closed it" in run("status", "x").stdout


def test_compute_raises_once_the_cluster_has_ended_under_its_client():
    code = """
import dask, daskslurm, distributed, os, pytest, subprocess, time
here = dask.delayed(os.getpid, pure=False)
client = daskslurm.Cluster(local=True, device="cpu", workers_per_node=1).get_client()
subprocess.run(["daskslurm", "down"], check=True)
while client.status != "closed":
    time.sleep(0.01)
for call in (here().compute, here().persist):
    with pytest.raises(daskslurm.DaskSlurmError, match="has ended"):
        call()
client.close()
assert here().compute(scheduler="threads") == os.getpid()
with dask.config.set(scheduler="sync"):
    assert here().compute() == os.getpid()
with pytest.raises(daskslurm.DaskSlurmError):
    here().compute()
with daskslurm.Cluster(local=True, device="cpu", workers_per_node=1) as cluster, cluster.get_client():
    assert here().compute() != os.getpid()
assert here().compute() == os.getpid()
"""
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=180, env=os.environ | {"PATH": path})
