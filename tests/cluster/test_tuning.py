"""Workers keep the memory that they free, and give it back in time."""

import pytest

from tests.lab.hosts import HAS_CGROUPS
from tests.lab.user import found

pytestmark = pytest.mark.slurm
ONE = "--device cpu --workers-per-node 1 --threads-per-worker 1"
PAGES = 100 * 2**20 // 4096


@pytest.mark.parametrize("flags", ["", pytest.param("--start-method spawn", marks=pytest.mark.long)])
def test_memory_is_reused_and_given_back(user, flags):
    job = user.up("-N1 --mem=0", f"{ONE} --memory-limit 2GiB {flags} -- python reuse.py")
    seen = found(job.wait())
    assert seen.pop("faults") < PAGES / 10 and seen.pop("kept of large") > 100
    assert seen.pop("intervals") == [0, 0]
    assert seen == dict.fromkeys(["idle", "near the limit", "sparse", "without the GIL"], True)


def test_each_threads_arena_is_kept_and_trimmed(user):
    shape = "--device cpu --workers-per-node 1 --threads-per-worker 4 --memory-limit 3800MiB"
    seen = found(user.up("-N1 -c4 --mem=0", f"{shape} -- python reuse.py threads").wait())
    assert seen["kept"] > 300 and seen["idle"]


@pytest.mark.parametrize(
    ("flags", "intervals"),
    [
        ("--tuning off", [0.002, 0.005]),
        pytest.param("--env MALLOC_TRIM_THRESHOLD_=4096", [0, 0], marks=pytest.mark.long),
    ],
)
@pytest.mark.concurrent
def test_off_and_the_users_own_setting_keep_nothing(user, flags, intervals):
    seen = found(user.up("-N1 --mem=0", f"{ONE} --memory-limit 2GiB {flags} -- python reuse.py").wait())
    assert seen["faults"] > PAGES / 10 and seen["kept of large"] < 20 and seen["intervals"] == intervals


@pytest.mark.skipif(not HAS_CGROUPS, reason="needs memory limits")
def test_a_busy_worker_makes_room_for_the_command(user):
    """A worker keeps at most 15% of its limit, which must be more than the 400 MiB that the task frees."""
    seen = found(user.up("-N1 --mem=0", f"{ONE} --memory-limit 3500MiB -- python reuse.py crowd").wait())
    assert seen["crowded"] and not seen["with room"]


def test_a_task_that_fits_under_stock_dask_is_not_lost_to_reused_memory(user):
    job = user.up("-N1 --mem=0", f"{ONE} --memory-limit 2GiB -- python reuse.py unwritten")
    seen = found(job.wait())
    assert seen["written"] == [1550, 1550, 1900] and seen["same worker"][:2] == [True, True]  # Dask pauses at 1,638.
