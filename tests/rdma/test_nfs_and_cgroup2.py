"""Jobs as at most centres: the home is on NFS, and Slurm enforces memory with version 2 cgroups."""

import json
import re
import shlex

import pytest

from daskslurm.plan.sizing import reserved_memory
from tests.lab.guests import CentreGuests
from tests.lab.user import PROJECT, found
from tests.rdma.owner import as_owner, sent_packets

pytestmark = [pytest.mark.rdma, pytest.mark.long]
MIB = 2**20
VARIABLES = {
    "DASK_DASKSLURM__PRELOAD": f"{CentreGuests.home}/witness.py",
    # These two are back at their defaults, because the cache lives in the home, and tuning reads the cgroup.
    "DASK_DASKSLURM__IMPORT_CACHE": "on",
    "DASK_DASKSLURM__TUNING": "on",
}


@pytest.fixture(scope="module")
def guests():
    with CentreGuests.running() as guests:
        furnish(guests)
        yield guests


def furnish(guests):
    files = [PROJECT / "sbatch", PROJECT / "examples", *(PROJECT / "tests/rdma/jobs").glob("*.py")]
    guests.root("n1", as_owner(guests, shlex.join(["cp", "-r", *map(str, files), "."])))


def on_server(guests, name):
    return guests.root("n1", f"cat {guests.home_on_server}/{name}")


def ended(guests, job):
    """Wait for the queue to empty, and return the job's state and its log, as the NFS server has it."""
    guests.root("n1", "while squeue -h | grep -q .; do sleep 5; done", deadline=1200)
    fields = dict(re.findall(r"(\w+)=(\S+)", guests.root("n1", f"scontrol show job {job}")))
    assert fields["WorkDir"] == guests.home and fields["StdOut"].startswith(f"{guests.home}/")
    log = on_server(guests, fields["StdOut"].removeprefix(f"{guests.home}/"))
    print(log)
    return fields["JobState"], log


def run_job(guests, arguments):
    job = guests.root("n1", as_owner(guests, f"sbatch --parsable {arguments}", **VARIABLES)).strip()
    return job, *ended(guests, job)


def oom_kills(guests, node):
    return int(guests.root(node, "sed -n 's/^oom_kill //p' /sys/fs/cgroup/system.slice/memory.events"))


def assert_on_nfs_and_within_the_limit(guests, job, node, granted, is_head):
    mount = guests.root(node, "findmnt --noheadings --output FSTYPE,OPTIONS /nfs")
    # The kernel lists an option of its caches only if that differs from the default.
    assert mount.startswith("nfs4 ") and not re.search("noac|acreg|acdir|lookupcache|nocto", mount), mount
    seen = json.loads(on_server(guests, f"seen-{job}-{node}.json"))
    print(node, seen)
    assert seen["filesystems"] == ["nfs", "nfs", "cgroup2fs"]
    assert re.fullmatch(rf"0::/system.slice/\S*slurmstepd.scope/job_{job}/step_\S+", seen["cgroup"])
    limit = seen["cgroup_limit"]
    assert limit == pytest.approx(0.9 * granted, abs=MIB)
    assert seen["worker_limit"] == limit - reserved_memory(limit, is_head)


def test_the_main_job(guests):
    before = {node: (sent_packets(guests, node), oom_kills(guests, node)) for node in ("n1", "n2")}
    job, state, log = run_job(guests, "sbatch/ib.sh python examples/merge.py")
    assert "2 workers on 2 nodes, UCX rc_verbs on rxe0:1" in log and "merged 4,000,000 rows on 2 workers" in log
    assert state == "COMPLETED" and "the result is correct" in log and "(exit 0)" in log and "restarting" not in log
    for node, (packets, kills) in before.items():
        assert_on_nfs_and_within_the_limit(guests, job, node, 2400 * MIB, is_head=node == "n1")
        assert sent_packets(guests, node) - packets > 20_000_000 / 4096 and oom_kills(guests, node) == kills
    assert guests.root("n1", f"find {guests.home_on_server}/.daskslurm/_imports -name '*.cache' -size +1M")


def test_a_further_job_joins_from_the_other_node_works_and_is_drained(guests):
    printed = guests.root("n1", as_owner(guests, "timeout 1200 python grow_and_drain.py", **VARIABLES), deadline=1260)
    print(printed)
    kept = found(printed)
    first, further = kept["first"], kept["further"]
    assert kept["scattered"] == list(range(20)) and kept["results"] == [further] * 10
    (state, log), (further_state, _) = ended(guests, first), ended(guests, further)
    assert f"job {further} has joined group default: 1 worker on n1" in log and f"job {further} has left: " in log
    assert state == further_state == "COMPLETED" and "restarting" not in log
    assert_on_nfs_and_within_the_limit(guests, first, "n2", 2000 * MIB, is_head=True)
    assert_on_nfs_and_within_the_limit(guests, further, "n1", 2000 * MIB, is_head=False)


def test_the_limit_is_enforced_and_named_as_the_cause(guests):
    before = oom_kills(guests, "n2")
    up = shlex.join(["daskslurm", "up", "--mode=tcp", "--", "python", "-c", "b'x' * 1_500_000_000"])
    _, state, log = run_job(guests, shlex.join(["--nodelist=n2", "--mem=1000M", "--wrap", up]))
    assert oom_kills(guests, "n2") > before and state != "COMPLETED"
    assert "the command was killed as the node ran out of memory (the job may use 900 MiB there)" in log
    assert "(exit 137)" in log
