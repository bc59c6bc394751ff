"""`ib` on real RDMA devices. The guests are emulated, and one cluster takes minutes, so each job checks much."""

import re
import shlex
import shutil

import pytest

from tests.lab import driver
from tests.lab.guests import Guests
from tests.lab.hosts import wait_until
from tests.lab.user import PROJECT, found
from tests.rdma.owner import as_owner, sent_packets

pytestmark = pytest.mark.rdma
LOSE_PACKETS = """
nft add table inet lossy
nft add chain inet lossy in '{ type filter hook input priority 0; }'
nft add rule inet lossy in udp dport 4791 numgen inc mod 10 == 0 drop
"""


@pytest.fixture(scope="module")
def guests():
    with Guests.running() as guests:
        for name in ("sbatch", "examples"):
            shutil.copytree(PROJECT / name, guests.shared / name)
        for job in ("transfer.py", "frames.py", "move_frames.py"):
            shutil.copy(PROJECT / "tests/jobs" / job, guests.shared)
        yield guests


def submit(guests, arguments, **options):
    job = guests.root("n1", as_owner(guests, f"sbatch --parsable {arguments}", **options)).strip()
    return guests.shared / f"slurm-{job}.out"


def await_text(log, pattern):
    def content():
        return log.read_text() if log.exists() else ""

    wait_until(
        lambda: re.search(rf"{pattern}|\(exit \d+\)", content()), lambda: f"{pattern} in:\n{content()}", 900, 0.5
    )
    return content()


def finish(guests, log):
    await_text(log, r"\(exit")
    guests.root("n1", "while squeue -h | grep -q .; do sleep 1; done")
    print(log.read_text())
    return log.read_text()


def test_the_main_job_merges_over_rdma(guests):
    before = {node: sent_packets(guests, node) for node in ("n1", "n2")}
    log = finish(guests, submit(guests, "sbatch/ib.sh python examples/merge.py"))
    assert "2 workers on 2 nodes, UCX rc_verbs on rxe0:1" in log and "merged 4,000,000 rows on 2 workers" in log
    assert "the result is correct" in log and "(exit 0)" in log and "restarting" not in log
    # The two frames hold 128 MB, and about a quarter of that leaves each node. A packet carries at most 4,096 bytes.
    assert all(sent_packets(guests, node) - count > 20_000_000 / 4096 for node, count in before.items())


@pytest.mark.long
def test_the_wheels_ucx_is_refused(guests):
    log = finish(guests, submit(guests, "sbatch/ib.sh true", ucx=False))
    assert "failed on n[1-2] while checking nodes (exit 69)" in log and "PyPI is built without verbs" in log


@pytest.mark.long
def test_a_low_memlock_limit_is_refused(guests):
    log = finish(guests, submit(guests, "-N2 --wrap 'srun prlimit --memlock=67108864 daskslurm up --mode ib -- true'"))
    assert "(exit 69)" in log and "the memlock limit is 64 MiB" in log and "LimitMEMLOCK" in log


@pytest.mark.long
def test_rdma_is_proven_and_carries_the_data_and_lost_packets_are_reported(guests):
    # UCX takes minutes to recover from loss here, so a plain verbs program makes the traffic that is lost.
    # Its own retries may outlast the minute, and by then it has lost enough.
    lossy = "until [ -e lossy ]; do sleep 1; done; timeout 60 ibv_rc_pingpong -g 1 -s 65536 -n 5 n2 >/dev/null"
    lossy += " || [ $? = 124 ]"
    path = submit(guests, shlex.join(["sbatch/ib.sh", "python", "transfer.py", "sh", "-c", lossy]))
    assert "FOUND" in await_text(path, "FOUND")
    server = "timeout 100 ibv_rc_pingpong -g 1 -s 65536 -n 5 >/dev/null 2>&1 &"
    guests.root("n2", f"{LOSE_PACKETS}\n{server}\nuntil ss -ltn | grep -q :18515; do sleep 0.5; done; touch lossy")
    try:
        log = finish(guests, path)
    finally:
        guests.root("n2", "nft delete table inet lossy")
    assert "2 workers on 2 nodes, UCX rc_verbs on rxe0:1" in log and "20 MB moved between two nodes, intact" in log
    assert found(log)["packets"] > 20_000_000 / 4096
    assert re.search(r"fabric: n[12] rxe0 port 1 \w+ \+\d+ \(loss or retry\)", log) and "(exit 0)" in log


@pytest.mark.long
def test_the_main_job_on_its_defaults_moves_gpu_memory_with_pools_on(guests):
    stand_in = driver.build(guests.directory / "driver")
    before = sent_packets(guests)
    log = finish(
        guests, submit(guests, "-N2 --gpus-per-node=2 sbatch/ib.sh python move_frames.py 20000000", **stand_in)
    )
    assert "4 workers on 2 nodes, UCX rc_verbs on rxe0:1, 4 distinct GPUs, GPU memory moved intact" in log
    moved = found(log)
    assert moved["to the last worker"] == moved["to the second worker"] == "device"
    assert (moved["gathered"], moved["scattered"], moved["in a graph"]) == ("host", "host", "pickle")
    assert len(moved["pools"]) == 4 and all(10e9 < size < maximum for size, maximum in moved["pools"])
    assert sent_packets(guests) - before > 20_000_000 / 4096
    assert "(exit 0)" in log and "restarting" not in log and "WARNING" not in log


@pytest.mark.long
def test_a_connection_without_an_rdma_lane_is_refused(guests):
    log = finish(guests, submit(guests, "sbatch/ib.sh true", UCX_TLS="tcp"))
    assert "warning: n[1-2]: UCX_TLS=tcp rules out RDMA" in log and "ready in" not in log
    assert "failed on n[1-2] while proving connections (exit 69)" in log, log
    assert "by tcp on eth0, with no RDMA lane" in log


@pytest.mark.long
def test_a_job_that_joins_proves_rdma_to_the_first(guests):
    waits = "python -c 'import distributed; distributed.Client().wait_for_workers(2)'"
    up = shlex.join(["daskslurm", "up", "--mode=ib", "--workers-per-node=1", "--adapt=2:2", "--", "sh", "-c", waits])
    log = finish(guests, submit(guests, shlex.join(["-N1", "--exclusive", "--wrap", up])))
    assert re.search(r"has joined group default: 1 worker on n[12], UCX rc_verbs on rxe0:1\n", log), log
    assert "(exit 0)" in log and "RDMA NOT PROVEN" not in log
