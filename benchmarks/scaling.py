"""Adaptive clusters beside dask-jobqueue's, and the head's work as jobs join."""

import json
import shlex
import statistics
import time
from collections import Counter

from benchmarks.peers import medians
from daskslurm.head import events, step
from daskslurm.protocol.message import Heartbeat
from daskslurm.rundir.records import Size
from tests.unit.head.simulated_jobs import ElasticWorld

# In pairs that keep an idle job equally long. SLURMCluster does so for 3 s by default.
PAIRS = (("daskslurm, tuned", "SLURMCluster, tuned"), ("daskslurm, idle for 3 s", "SLURMCluster"))
QUEUE_WAIT = 10


def _count_calls(site):
    """Returns a PATH on which each call is noted, and each job waits in the queue."""
    shims = site.directory / "shims"
    shims.mkdir(exist_ok=True)
    for name, extra in (("sbatch", f"--begin=now+{QUEUE_WAIT}"), ("scancel", "")):
        real = site.run("sh", "-c", f"command -v {name}").strip()
        note = f"echo {name} >>{shlex.quote(str(site.directory / 'calls'))}"
        (shims / name).write_text(f'#!/bin/sh\n{note}\nexec {real} {extra} "$@"\n')
        (shims / name).chmod(0o755)
    return f"{shims}:{site.run('printenv', 'PATH').strip()}"


def _node_seconds(site):
    """By job. One that never started has no nodes."""
    shown = site.run("env", "SLURM_TIME_FORMAT=%s", "squeue", "--me", "-h", "--states=all", "--format=%i|%D|%S|%e|%N")
    rows = (line.split("|") for line in shown.splitlines())
    return {job: int(nodes) * (int(end) - int(start)) for job, nodes, start, end, hosts in rows if hosts}


def _once(site, workload, launcher, nodes):
    (site.directory / "calls").unlink(missing_ok=True)
    variables = f"PATH={_count_calls(site)}", f"SBATCH_ARGUMENTS={json.dumps(site.sbatch_arguments)}"
    earlier = _node_seconds(site)
    printed = site.run("env", *variables, "python", "adapting.py", workload, launcher, str(nodes))
    site.wait_for_release()
    held = sum(seconds for job, seconds in _node_seconds(site).items() if job not in earlier)
    calls = len((site.directory / "calls").read_text().split())
    return json.loads(printed.splitlines()[-1]) | {"node_seconds": held, "calls": calls}


def bursts(site, repeats, nodes):
    runs = {launcher: [] for pair in PAIRS for launcher in pair}
    for _ in range(repeats):
        for launcher in runs:
            runs[launcher].append(_once(site, "bursts", launcher, nodes))
    return {launcher: medians(own) for launcher, own in runs.items()}


def time_limit(site, nodes):
    """Half of the nodes are left for the jobs that take over."""
    launchers = ("daskslurm", "SLURMCluster, tuned", "SLURMCluster")
    return {launcher: _once(site, "chains", launcher, nodes // 2) for launcher in launchers}


def first_result(site, repeats, nodes):
    launchers = {
        "daskslurm": ["daskslurm", str(nodes)],
        "dask-jobqueue": ["dask_jobqueue", str(nodes)],
        "dask-jobqueue, forkserver": ["dask_jobqueue", str(nodes), "forkserver"],
    }
    runs = {launcher: [] for launcher in launchers}
    for _ in range(repeats):
        for launcher, arguments in launchers.items():
            variable = f"SBATCH_ARGUMENTS={json.dumps(site.sbatch_arguments)}"
            printed = site.run("env", variable, "python", "first_result.py", *arguments)
            runs[launcher].append(json.loads(printed.splitlines()[-1]))
            site.wait_for_release()
    return {launcher: medians(own) for launcher, own in runs.items()}


class _TimedWorld(ElasticWorld):
    """Charges the cluster's head for each event, by the number of jobs that had joined."""

    def __init__(self, seed):
        super().__init__(Size(1000, 1000), seed, queue_wait=(10, 10), nodes_in_a_job=10, command_takes=150)
        self.for_joins, self.for_ticks, self.ticks = Counter(), Counter(), Counter()

    def post(self, event):
        if self.ended_at is not None:
            return
        tenth, began = min(len(self.admitted), 99) // 10, time.process_time()
        decided = step.on_event(self.state, event, self.now)
        spent = time.process_time() - began
        if isinstance(event, events.Tick):
            self.for_ticks[tenth] += spent
            self.ticks[tenth] += 1
        elif self.jobs and len(self.admitted) < 100 and not self.state.stopping and not _is_a_beat(event):
            self.for_joins[tenth] += spent
        for action in decided:
            self._carry_out(action)


def _is_a_beat(event):
    return isinstance(event, events.AgentHeartbeat) or isinstance(getattr(event, "message", None), Heartbeat)


def joins(repeats):
    """Milliseconds of CPU, as 1,000 simulated nodes join in 100 jobs."""
    worlds = [_TimedWorld(seed) for seed in range(repeats)]
    for world in worlds:
        world.run()
        assert len(world.in_slurm("COMPLETED")) == 100
    return {
        f"{10 * tenth + 1} to {10 * tenth + 10}": {
            "join": statistics.median(100 * world.for_joins[tenth] for world in worlds),
            "tick": statistics.median(1000 * world.for_ticks[tenth] / world.ticks[tenth] for world in worlds),
        }
        for tenth in (1, 4, 8)
    }
