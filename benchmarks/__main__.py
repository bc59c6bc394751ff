"""Run daskslurm and its peers in turn, and write results.json, results.md and startup.png."""

import argparse
import json
import os
import platform
import signal
from importlib.metadata import version
from pathlib import Path

from benchmarks import (
    computing,
    costs,
    faults,
    journal,
    peers,
    rendezvous,
    report,
    scaling,
    scheduler,
    shared_files,
    sites,
)

NAMES = (
    *("compute-1", "compute-4", "pressure", "slowfs", "slowfs-growth"),
    *("start-4", "start-8", "merge", "shaped", "profile", "security"),
    *("files", "idle", "growth", "rendezvous", "faults", "quick", "bursts", "time-limit", "joins"),
    *("jobqueue", "journal", "journal-week", "resume", "transfers", "small-tasks", "registering"),
)
LAB_ONLY = ("slowfs", "slowfs-growth", "shaped", "faults", "bursts", "time-limit")


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}; all by default")
    parser.add_argument("--lab", action="store_true", help="on a lab that this starts, as root; else through sbatch")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--nodes", type=int, default=4)
    parser.add_argument("--most-nodes", type=int, default=32, help="for growth and slowfs-growth")
    parser.add_argument("--interface", default="ib0", help="for the peers, on a real cluster")
    parser.add_argument("--sbatch-arg", action="append", default=[], help="such as --sbatch-arg=--partition=debug")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"))
    arguments = parser.parse_args()
    possible = [name for name in NAMES if arguments.lab or name not in LAB_ONLY]
    if unknown := set(arguments.names) - set(possible):
        parser.error(f"cannot run {', '.join(unknown)} here; choose from {', '.join(possible)}")
    arguments.names = arguments.names or possible
    return arguments


def measure(name, arguments):
    repeats, nodes = arguments.repeats, arguments.nodes
    if name == "rendezvous":
        return rendezvous.measure(repeats)
    if name == "journal-week":
        return journal.week()
    if name == "registering":
        return scheduler.joining()
    if name == "joins":
        return scaling.joins(repeats)
    sizes = [2**power for power in range(1, arguments.most_nodes.bit_length())]
    if arguments.lab and name.startswith(("compute", "pressure", "small-tasks")):
        place = sites.lab_site(2, cpus=2 if name == "compute-1" else 4, memory=10240)
    elif arguments.lab:
        place = sites.lab_site(
            arguments.most_nodes if name.endswith("growth") else nodes, cpus=16 if name == "files" else 10
        )
    else:
        place = sites.real_site(arguments.sbatch_arg, arguments.interface)
    with place as site:
        return {
            "compute-1": lambda: computing.computations(site, repeats, threads=1),
            "compute-4": lambda: computing.computations(site, repeats, threads=4),
            "pressure": lambda: computing.pressure(site, repeats),
            "slowfs": lambda: shared_files.compare(site, repeats, nodes),
            "slowfs-growth": lambda: shared_files.growth(site, repeats, sizes[1:]),
            "start-4": lambda: peers.compare(site, repeats, nodes, 4),
            "start-8": lambda: peers.compare(site, repeats, nodes, 8, ["memory"]),
            "merge": lambda: peers.merge(site, repeats, nodes),
            "shaped": lambda: peers.shaped(site, repeats, nodes),
            "profile": lambda: costs.profile(site, repeats, nodes),
            "security": lambda: costs.security(site, repeats),
            "files": lambda: costs.file_operations(site),
            "idle": lambda: costs.idle(site),
            "growth": lambda: costs.growth(site, repeats, sizes),
            "faults": lambda: faults.measure(site, repeats),
            "quick": lambda: costs.quick_things(site, repeats, nodes),
            "bursts": lambda: scaling.bursts(site, repeats, nodes),
            "journal": lambda: journal.overhead(site, repeats),
            "resume": lambda: computing.resuming(site, repeats),
            "transfers": lambda: computing.transfers(site, repeats),
            "small-tasks": lambda: scheduler.small_tasks(site, repeats),
            "jobqueue": lambda: scaling.first_result(site, repeats, nodes),
            "time-limit": lambda: scaling.time_limit(site, nodes),
        }[name]()


def main():
    arguments = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the lab is taken down
    arguments.out.mkdir(parents=True, exist_ok=True)
    versions = {name: version(name) for name in ("daskslurm", "distributed", "dask-jobqueue", "pandas")}
    setting = {"lab": arguments.lab, "nodes": arguments.nodes, "repeats": arguments.repeats, "cores": os.cpu_count()}
    results = {"setting": setting | versions | {"python": platform.python_version()}}
    for name in arguments.names:
        results[name] = measure(name, arguments)
        print(report.tables({name: results[name]}), flush=True)
        (arguments.out / "results.json").write_text(json.dumps(results, indent=1))
    (arguments.out / "results.md").write_text(report.tables(results))
    report.chart(results, arguments.out / "startup.png")


main()
