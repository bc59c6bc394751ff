"""What only a real GPU can show. These need CuPy too, and no Slurm."""

import json
import subprocess
import sys

import pytest

from tests.lab.user import found

pytestmark = pytest.mark.gpu
JOB = """
import json, cupy, dask, distributed

def pool():
    import rmm
    resource = rmm.mr.get_current_device_resource()
    return resource.pool_size() if isinstance(resource, rmm.mr.PoolMemoryResource) else 0

def allocator():
    return cupy.cuda.get_allocator().__name__

client = distributed.Client()
first, *_, last = [*client.nthreads()] * 2
made = client.submit(cupy.arange, 1_000_000, workers=[first])
sent = client.scatter(cupy.arange(1000), direct=True, workers=[last])
gathered = client.gather(made, direct=False)
print("FOUND", json.dumps({
    "pools": list(client.run(pool).values()),
    "scheduler_pool": client.run_on_scheduler(pool),
    "allocator": client.submit(allocator).result(),
    "total": client.submit(lambda: cupy.cuda.Device().mem_info[1]).result(),
    "sum": client.submit(lambda a, b: int(a.sum() + b.sum()), made, sent, workers=[last]).result(),
    "gathered": [type(gathered).__module__, int(gathered[-1])],
}))
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    home = tmp_path_factory.mktemp("state")
    argv = ["env", f"DASKSLURM_HOME={home}", sys.executable, "-m", "daskslurm", "up", "--local", "--mode=ucx"]
    done = subprocess.run([*argv, "--", sys.executable, "-c", JOB], capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout + done.stderr
    (ready,) = home.glob("*/*/run-1/ready.json")
    return found(done.stdout) | json.loads(ready.read_text())


def test_rmm_pools(run):
    assert run["scheduler_pool"] == pytest.approx(1e9, rel=0.01) and "rmm" in run["allocator"]
    assert min(run["pools"]) == pytest.approx(0.7 * run["total"] - 1e9, rel=0.05)


def test_cupy_arrays_travel_over_ucx(run):
    assert run["sum"] == sum(range(1_000_000)) + sum(range(1000))


def test_a_tcp_client_gathers_a_cupy_array(run):
    assert run["gathered"] == ["cupy", 999_999]


def test_the_driver_names_each_workers_gpu(run):
    assert "distinct GPU" in run["transport"]
