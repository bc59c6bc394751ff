"""Each cause of wasted time is planted in two ways, and the first finding must name it. Healthy jobs get none."""

import json

import pytest

pytestmark = [pytest.mark.slurm, pytest.mark.long]
WORKERS = "--workers-per-node 2 --threads-per-worker 1"
PLANTED = {
    "unused": ["no_client", "local_cluster"],
    "command": ["before", "between"],
    "serial": ["chain", "loop"],
    "straggler": ["same_name", "own_name"],
    "small-tasks": ["map", "chunks"],
    "waiting": ["sleep", "lock"],
    "memory": ["spilling", "deaths"],
    "transfer": ["pairs", "all_to_all"],
    "slow-node": ["cpu", "disk"],
    "gpu-idle": ["cpu_tasks", "cpu_workers"],
    "healthy": ["sweep", "array", "programs", "own_threads", "gpu"],
}
OPTIONS = {
    "memory_spilling": "--memory-limit 400MB",
    "memory_deaths": "--memory-limit 400MB --set distributed.scheduler.allowed-failures=30",
    "gpu-idle_cpu_tasks": "--device gpu-plain",
    "gpu-idle_cpu_workers": "--device cpu",
    "healthy_gpu": "--device gpu-plain",
}


@pytest.mark.parametrize(("kind", "way"), [(kind, way) for kind, ways in PLANTED.items() for way in ways])
def test_the_first_finding_names_the_cause(user, alter, stand_in, kind, way):
    name = f"{kind}_{way}"
    for node in ("node01", "node02") if kind == "transfer" else ():
        alter(node, "tc qdisc add dev ib0 root tbf rate 200mbit burst 1mb latency 1s", "tc qdisc del dev ib0 root")
    gpus, env = ("--gpus-per-node=2", stand_in | {"STANDIN_USE": "90" if kind == "healthy" else "0"})
    sbatch = f"-w node[01-02] -c2 --mem=0 {gpus * ('gpu' in name)}"
    job = user.up(
        sbatch, f"{WORKERS} {OPTIONS.get(name, '')} -- python planted.py {name}", env if "gpu" in name else None
    )
    log = job.wait()
    found = json.loads(user.run(f"daskslurm report {job.id} --json"))["findings"]
    print(name, [(one["kind"], round(one["share"], 2)) for one in found], *(one["text"] for one in found[:1]))
    assert [one["kind"] for one in found[:1]] == [kind] * (kind != "healthy"), user.run(f"daskslurm report {job.id}")
    assert ("finding: " in log) == bool(found) and all(one["fix"] in log for one in found[:1])
