"""What daskslurm itself costs: authentication, file operations, idle CPU, growth, and its quick verbs."""

import re
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.peers import fill_import_cache, medians
from daskslurm.node import counters
from tests.lab.ports import write_port
from tests.lab.user import PROJECT, found

ONE_EACH = "--device cpu --workers-per-node 1 --threads-per-worker 1"


def security(site, repeats):
    recipe = (PROJECT / "docs/security.md").read_text().split("```bash\n")[1].split("```")[0]
    site.run("env", f"HOME={site.directory}", "bash", "-ec", recipe)
    runs = {"none": [], "auth": [], "tls": []}
    for _ in range(repeats):
        for name, own in runs.items():
            command = f"DASK_CONFIG=.config/dask daskslurm up {ONE_EACH} --security {name} -- python throughput.py"
            own.append(found(site.batch(["--nodes=2"], command)))
    return {name: medians(own) for name, own in runs.items()}


def profile(site, repeats, nodes):
    """Where a start's CPU time and a node's memory go, with 8 workers on each node."""
    shape = "--device cpu --workers-per-node 8 --threads-per-worker 1 --memory-limit 900MB"
    script = f"exec daskslurm up {shape} -- python processes.py"
    runs = [found(site.batch([f"--nodes={nodes}"], script)) for _ in range(repeats)]
    return {kind: medians([run[kind] for run in runs]) for kind in runs[0]}


def file_operations(site):
    """On the second node, outside the kernel's and the node's own file systems."""
    counts = {}
    fill_import_cache(site)
    for workers in (1, 16):
        trace = "strace -f -qq -y -e trace=%file,getdents64 -o trace.$SLURM_NODEID"
        task = f"{trace} daskslurm up --device cpu --workers-per-node {workers} --threads-per-worker 1"
        task += f" -- python workload.py daskslurm 2 {workers} default"
        log = site.batch(["--nodes=2"], f"srun --ntasks-per-node=1 --whole bash -c 'exec {task}'")
        assert "(exit 0)" in log, log
        calls = re.findall(
            r'^\d+ +\w+\((?:AT_FDCWD<[^>]*>, )?(?:"|\d+<)([^">]*)', (site.directory / "trace.1").read_text(), re.M
        )
        counts[workers] = sum(not re.match(r"/(proc|sys|dev|tmp)\b|pipe:|socket:|anon", path) for path in calls)
    return counts


def idle(site, seconds=20):
    """Shares of a core, on the second node."""
    measure = f"""
import json, os, time, distributed, psutil
def cpu():
    worker = psutil.Process()
    return [sum(process.cpu_times()[:2]) for process in (worker.parent().parent(), worker)]
client = distributed.Client()
hosts = client.run(lambda: os.uname().nodename)
last = max(hosts, key=hosts.get)
before = client.run(cpu)[last]
time.sleep({seconds})
print("FOUND", json.dumps([(b - a) / {seconds} for a, b in zip(before, client.run(cpu)[last])]))
"""
    (site.directory / "idle.py").write_text(measure)
    agent, worker = found(site.batch(["--nodes=2"], f"daskslurm up {ONE_EACH} --mode tcp -- python idle.py"))
    log = site.batch(["--nodes=2"], f"daskslurm up {ONE_EACH} --mode ucx -- python idle.py")
    return {"agent": agent, "tcp worker": worker, "ucx worker": found(log)[1] if "FOUND" in log else None}


def growth(site, repeats, sizes):
    """CPU seconds of a whole start and stop, with one worker on each node."""

    def once(nodes):
        task = f'TIMEFORMAT="cpu $SLURM_NODEID %U %S"; time daskslurm up {ONE_EACH} -- true'
        log = site.batch([f"--nodes={nodes}"], f"srun --ntasks-per-node=1 --whole bash -c '{task}'")
        assert "(exit 0)" in log, log
        cpu = {
            int(node): float(user) + float(system)
            for node, user, system in re.findall(r"^cpu (\d+) (\S+) (\S+)", log, re.M)
        }
        return {"head": cpu.pop(0), "other": statistics.median(cpu.values())}

    return {nodes: medians([once(nodes) for _ in range(repeats)]) for nodes in sizes}


def named_again(site, repeats):
    """A notebook's first cell, in a new process each time, with the cluster of that name alive."""
    cell = """
import daskslurm
cluster = daskslurm.Cluster(name="benchmark", shutdown_on_close=False, nodes=2, device="cpu", workers_per_node=1)
cluster.get_client().list_datasets()
"""

    def once():
        began = time.perf_counter()
        site.run("python", "-c", cell)
        return time.perf_counter() - began

    once()
    try:
        return statistics.median(once() for _ in range(repeats))
    finally:
        site.run("daskslurm", "down", "benchmark")


def quick_things(site, repeats, nodes):
    def seconds(line, options=None):
        script = f'for _ in $(seq {repeats}); do TIMEFORMAT="took %R"; time {line} >/dev/null; done 2>&1'
        output = site.batch(options, script) if options else site.run("bash", "-c", script)
        return statistics.median(map(float, re.findall(r"^took (\S+)", output, re.M)))

    with tempfile.TemporaryDirectory() as directory:
        port, hardware = (
            [entry.partition("/")[0] for entry in " ".join(table.values()).split()]
            for table in (counters._PORT, counters._HARDWARE)
        )
        for number in range(9):
            write_port(
                Path(directory),
                f"mlx5_{number}",
                counters=dict.fromkeys(port, 0),
                hw_counters=dict.fromkeys(hardware, 0),
            )
        began = time.perf_counter()
        counters.compare(counters.read_ports(Path(directory)), counters.read_ports(Path(directory)))
        reading = time.perf_counter() - began
    return {
        "help": seconds("daskslurm --help"),
        "doctor": seconds("daskslurm doctor", [f"--nodes={nodes}"]),
        "counters": reading,
        "named cluster": named_again(site, repeats),
    }
