import pytest

from daskslurm.head import usage
from daskslurm.plan import fit
from daskslurm.plan.sizing import GIB, MIB

FIGURES = {"cpu_use": 0.8, "thread_use": 0.05, "gpu_use": None, "served_seconds": 600, "spilled_bytes": 0, "clients": 1}
FIGURES |= {"peak_worker_memory": 20, "worker_memory_limit": 100}
USED = {"nodes": 4, "cpus": 32, "gpus": 0, "workers": 8, "memory": 256 * GIB, "seconds": 2400}
USED |= {"worker_memory": 3 * GIB, "head_memory": GIB}


@pytest.mark.parametrize(
    ("changes", "hint"),
    [
        ({}, ""),
        ({"cpu_use": 0.02}, "mostly idle"),
        ({"cpu_use": 0.02, "clients": 0}, "no client ever connected"),
        ({"cpu_use": 0.02, "gpu_use": 0.9}, ""),
        ({"cpu_use": 0.02, "thread_use": 0.9}, ""),
        ({"cpu_use": 0.02, "thread_use": None}, ""),
        ({"cpu_use": 0.02, "served_seconds": 5}, ""),
        ({"spilled_bytes": 500}, "short of memory"),
        ({"peak_worker_memory": 95}, "short of memory"),
        ({"worker_memory_limit": 0, "spilled_bytes": 500}, ""),
    ],
)
def test_sizing_hints(changes, hint):
    given = usage.hint(FIGURES | changes)
    assert hint in given and bool(given) == bool(hint)


@pytest.mark.parametrize(
    ("changes", "flags"),
    [
        ({}, "--nodes=4 --cpus-per-task=32 --mem=54G --time=0:50:00"),  # 24 GiB are 0.6 of three quarters of that
        ({"head_memory": 60 * GIB}, "--nodes=4 --cpus-per-task=32 --mem=106G --time=0:50:00"),
        ({"program_memory": 100 * GIB}, "--nodes=4 --cpus-per-task=32 --mem=157G --time=0:50:00"),
        ({"program_memory": 500 * GIB}, "--nodes=4 --cpus-per-task=32 --mem=256G --time=0:50:00"),
        ({"node_memory": 100 * GIB}, "--nodes=4 --cpus-per-task=32 --mem=125G --time=0:50:00"),
        ({"short_of_memory": True}, "--nodes=4 --cpus-per-task=32 --mem=512G --time=0:50:00"),
        ({"idle": True, "seconds": None}, "--nodes=2 --cpus-per-task=32 --mem=107G"),
        ({"idle": True, "nodes": 1, "seconds": 1}, "--nodes=1 --cpus-per-task=16 --mem=54G --time=0:05:00"),
        (
            {"gpus": 2, "workers": 2, "worker_memory": 100 * MIB, "head_memory": 0, "seconds": 100_000},
            "--nodes=4 --cpus-per-task=32 --mem=2G --gpus-per-node=2 --time=34:44:00",
        ),
    ],
)
def test_flags_that_would_fit(changes, flags):
    assert " ".join(fit.sbatch_flags(fit.Used(**USED | changes))) == flags
