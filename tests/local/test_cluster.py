"""`Cluster(local=True)`, and what `Cluster` refuses before anything starts."""

import json
import os
import socket
import subprocess
import sys
import time

import pytest

import daskslurm
from daskslurm.rundir import names
from daskslurm.rundir.records import Claim
from tests.local.program import run

pytestmark = pytest.mark.usefixtures("home")
SMALL = {"local": True, "device": "cpu", "workers_per_node": 1}


def test_closing_stops_it_and_a_second_object_does_not():
    with daskslurm.Cluster(name="été", **SMALL) as cluster:
        with daskslurm.Cluster.from_name("été") as other:
            assert other.job_id == cluster.job_id and other.name == "été"
        assert cluster.get_client().submit(os.getpid).result() != os.getpid() and not cluster.ending()
        cluster.scale(1)
        with pytest.raises(daskslurm.DaskSlurmError, match="keeps the size"):
            cluster.scale(2)
    status = json.loads(run("status", "été", "--json").stdout)
    assert (status["state"], status["usage"]["tasks"], status["usage"]["sbatch_flags"]) == ("ended", 1, None)
    assert not os.path.exists(f"/proc/{cluster.job_id.rpartition('-')[2]}")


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
        ({"shutdown_on_close": "perhaps"}, "true or false"),
        ({"asynchronous": True}, "running event loop"),
    ],
)
def test_bad_keywords(home, options, cause):
    with pytest.raises(daskslurm.DaskSlurmError, match=cause) as error:
        daskslurm.Cluster(**options)
    assert error.value.status == 2 and not list(home.iterdir())
