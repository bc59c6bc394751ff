"""What the journal costs: in a run of empty tasks, and over a simulated week on 1,000 nodes."""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from types import SimpleNamespace

import psutil

from daskslurm.head import actions
from daskslurm.head import journal as head_journal
from daskslurm.rundir import journal, paths
from daskslurm.rundir.records import Outcome
from daskslurm.scheduler.journal import Recorder
from tests.lab.user import found
from tests.unit.head.simulation import World

WEEK, NODES, TASKS = 7 * 86400, 1000, 10**7
SAMPLES = 1000  # A real scheduler sends one each second, which would take hours to simulate.


def overhead(site, repeats):
    shape = "--device cpu --workers-per-node 1 --threads-per-worker 1"
    script = f"exec daskslurm up {shape} -- python empty_tasks.py 100000 {repeats}"
    return found(site.batch(["--nodes=2", "--time=120"], script))


class _Made(SimpleNamespace):
    __hash__ = object.__hash__


def _scheduler():
    idle = {"executing": {}, "processing": (), "actors": (), "status": None, "nthreads": 32, "memory_limit": 2**38}
    workers = {
        number: _Made(extra={"node": f"node{number:04}"}, metrics={"memory": 2**37 + number}, **idle)
        for number in range(NODES)
    }
    return _Made(workers=workers, task_groups={}, queued=(), unrunnable=())


def week():
    return asyncio.run(_week())  # The recorder reads its event loop's clock.


async def _week():
    """Feed the real recorder and the real head with tasks whose names never repeat."""
    scheduler, state = _scheduler(), World().state
    recorder, memory, largest = Recorder(scheduler), {}, ()
    for sample in range(1, SAMPLES + 1):
        for number in range(TASKS // SAMPLES):
            task = _Made(prefix=_Made(name=f"task_{sample}_{number}"))
            times = [{"action": "compute", "start": 0, "stop": 1 + number / 7919}]
            recorder.task_ran(task, scheduler.workers[number % NODES], times)
        head_journal.add(actions.ClusterStep(state, WEEK * sample / SAMPLES), recorder.sample())
        largest = state.journal.stored if len(state.journal.stored) == journal.MOST_INTERVALS else largest
        memory[sample] = psutil.Process().memory_info().rss / 2**20
    with tempfile.TemporaryDirectory() as home:
        os.environ[paths.HOME_VARIABLE] = home
        run = paths.JobDirectory.of(paths.LOCAL, "local-week-1").new_run()
        run.write(Outcome(0, "simulated"))
        journal.write(run.journal_file, largest)
        began = time.monotonic()
        subprocess.run([sys.executable, "-m", "daskslurm", "report", run.job.id], check=True, capture_output=True)
        del os.environ[paths.HOME_VARIABLE]
        return {
            "MB of the journal at its largest": run.journal_file.stat().st_size / 1e6,
            "seconds for report": time.monotonic() - began,
            "MiB of the recorder and the head, after 2 days": memory[2 * SAMPLES // 7],
            "MiB after 7 days": memory[SAMPLES],
        }
