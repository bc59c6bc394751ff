"""Start-up, memory, the merge and the release of nodes, for daskslurm and its peers in turn."""

import json
import shlex
import statistics
import subprocess
import time

from tests.lab.hosts import wait_until

FORKSERVER = "export DASK_DISTRIBUTED__WORKER__MULTIPROCESSING_METHOD=forkserver"
# What a nanny would set, for the peers that have none or fork before it acts; and a path to merge.py.
TUNING = "export OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 PYTHONHASHSEED=6640 PYTHONPATH=$PWD"
LAUNCHERS = ("daskslurm", "script", "script, forkserver", "SLURMRunner", "SLURMCluster, forkserver")


def _script(launcher, nodes, per_node, interface, extras, threads, memory):
    name, _, variant = launcher.partition(", ")
    workload = "merging.py" if "merge" in extras else "workload.py"
    arguments = shlex.join([str(nodes), str(per_node), interface, *extras])
    shape = f"--device cpu --workers-per-node {per_node} --threads-per-worker {threads} --memory-limit {memory}MB"
    line = {
        "daskslurm": f"exec daskslurm up {shape} {variant} -- python {workload} daskslurm {arguments}",
        "script": f"exec bash script.sh {workload} {arguments}",
        "SLURMRunner": f"exec srun -n {nodes * per_node + 2} -m cyclic python {workload} SLURMRunner {arguments}",
        "SLURMCluster": f"exec python {workload} SLURMCluster {arguments}",
    }[name]
    exports = [f"export THREADS={threads} MEMORY={memory}"]
    exports += [TUNING] * (name != "daskslurm") + [FORKSERVER] * (variant == "forkserver")
    return "\n".join(["date +%s.%N > started", *exports, line])


def once(site, launcher, nodes, per_node, interface, extras=(), threads=1, memory=900):
    """`memory` is each worker's limit, in MB."""
    result = site.directory / "result.json"
    result.unlink(missing_ok=True)
    script, driver = _script(launcher, nodes, per_node, interface, extras, threads, memory), None
    if launcher.startswith("SLURMCluster"):  # it submits its own jobs, from the login node
        argv = site.argv(["env", f"SBATCH_ARGUMENTS={json.dumps(site.sbatch_arguments)}", "bash", "-c", script])
        with (site.directory / "job.out").open("w") as log:
            driver = subprocess.Popen(argv, cwd=site.directory, stdout=log, stderr=log)
    else:
        (site.directory / "job.out").unlink(missing_ok=True)
        site.submit([f"--nodes={nodes}"], script)
    next_look = time.monotonic() + 15

    def finished():
        nonlocal next_look
        if time.monotonic() > next_look:
            next_look = time.monotonic() + 15
            gone = driver.poll() is not None if driver else site.released()
            if gone and not result.exists():
                raise RuntimeError(f"{launcher} failed:\n{(site.directory / 'job.out').read_text()[-3000:]}")
        return result in site.directory.iterdir()

    wait_until(finished, f"a result from {launcher}", 900 if site.user else 86400)
    site.wait_for_release()
    released = time.time()
    if driver:
        driver.wait(120)
    times, started = json.loads(result.read_text()), float((site.directory / "started").read_text())
    if "work" in times:
        return times["work"]
    if "merge" in extras:
        return {"merge": times["merge"], "merged": times["ended"] - started}
    measured = {name: times[name] - started for name in ("registered", "pandas")}
    return measured | {"release": released - times["ended"]} | {name: times[name] for name in extras}


def turns(launchers, repeats):
    """Each round begins with another launcher, so that neither a slow minute nor a place in the order favours one."""
    return [launchers[(first + step) % len(launchers)] for first in range(repeats) for step in range(len(launchers))]


def medians(runs):
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]} | {"runs": runs}


def fill_import_cache(site, extras=()):
    """As the environment's earlier jobs would have."""
    once(site, "daskslurm", 1, 1, site.interface, [name for name in extras if name == "merge"])


def compare(site, repeats, nodes, per_node, extras=(), launchers=LAUNCHERS, interface=None):
    runs = {launcher: [] for launcher in launchers}
    fill_import_cache(site, extras)
    for launcher in turns(launchers, repeats):
        runs[launcher].append(once(site, launcher, nodes, per_node, interface or site.interface, extras))
    return {launcher: medians(own) for launcher, own in runs.items()}


def merge(site, repeats, nodes):
    """Each peer has dask.dataframe in every worker before the merge is timed."""
    return compare(site, repeats, nodes, 4, ["merge"], ("daskslurm", "script, forkserver", "SLURMRunner"))


def shaped(site, repeats, nodes):
    """With eth0 at 1 Gbit/s, and the peer on Dask's default interface, which is eth0."""
    hosts = site.user.lab.nodes
    for host in hosts:
        host.shell("tc qdisc add dev eth0 root tbf rate 1gbit burst 512k latency 50ms")
    try:
        return compare(site, repeats, nodes, 4, ["merge"], ("daskslurm", "script, forkserver"), interface="default")
    finally:
        for host in hosts:
            host.shell("tc qdisc del dev eth0 root")
