"""What to change about a job, as a pure function of its journal's totals."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from daskslurm import text
from daskslurm.rundir.journal import Interval

USE_THE_CLUSTER = "write `from distributed import Client; client = Client()` before the work, and make no LocalCluster"
_LEAST_SHARE, _LEAST_SECONDS = 0.2, 10.0
_SHORTEST_TASK, _SCHEDULING_TIME = 0.1, 0.001  # The second is the scheduler's time for one task.
_IDLE_GPU = 0.05
_SLOW_NODE, _TASKS_TO_COMPARE = 2.0, 5


@dataclass(frozen=True)
class Finding:
    kind: str
    text: str  # the evidence, and the cost
    fix: str
    share: float  # of the workers' time


@dataclass(frozen=True)
class _Cause:
    kind: str
    cost: float  # in the seconds of all threads
    evidence: str
    fix: str


def find(total: Interval, has_command: bool) -> list[Finding]:
    """Return the causes that cost at least a fifth of the workers' time and 10 s, the costliest first."""
    if (threads := total.of_nodes("threads")) <= 0:
        return []
    findings = []
    for cause in _causes(total, has_command):
        share = min(1, cause.cost / threads)
        if share >= _LEAST_SHARE and share * total.served >= _LEAST_SECONDS:
            cost = f"this cost {share:.0%} of the workers' time ({text.hours(share * threads, 'thread')})"
            findings.append(Finding(cause.kind, f"{cause.evidence}; {cost}", cause.fix, share))
    return sorted(findings, key=lambda one: -one.share)


def _causes(total: Interval, has_command: bool) -> Iterator[_Cause]:
    if not total.tasks:
        evidence = "a client connected, but ran no task" if total.clients else "no client connected to the cluster"
        fix = USE_THE_CLUSTER if has_command else "start the cluster when the work is ready, or pass --idle-timeout"
        if has_command and total.clients:
            fix = "submit the work to that client: make no LocalCluster, and pass no scheduler= to compute"
        yield _Cause("unused", total.lost.no_tasks, evidence, fix)
        return
    yield from _too_few_tasks(total, has_command)
    yield from _memory_and_transfers(total)
    slow = _slow_node(total)
    yield from slow
    yield _waiting(total, already_explained=sum(cause.cost for cause in slow))
    yield from _idle_gpus(total)


def _wall_time(total: Interval, thread_seconds: float) -> str:
    return text.duration(round(thread_seconds / total.of_nodes("threads") * total.served))


def _costliest_task(total: Interval) -> str:
    return max(total.tasks, key=lambda name: total.tasks[name].seconds)


def _too_few_tasks(total: Interval, has_command: bool) -> Iterator[_Cause]:
    lost, threads = total.lost, round(total.of_nodes("threads") / max(total.served, 1e-9))
    evidence = f"for {_wall_time(total, lost.no_tasks)} the cluster had no task"
    if has_command:
        fix = "move that work into tasks, or into a job of its own; or let --adapt release the idle nodes"
        yield _Cause("command", lost.no_tasks, f"{evidence}, while the command did work of its own", fix)
    else:
        fix = "call adapt, so that idle nodes are released; if adapt is already on, lower its minimum or its idle_after"
        yield _Cause("command", lost.no_tasks, evidence, fix)

    evidence = f"fewer tasks were ready than the {threads} threads, and most time went to {_costliest_task(total)}"
    fix = "make more chunks or partitions, submit all tasks before you wait for one, or ask for fewer CPUs"
    yield _Cause("serial", lost.few_tasks, evidence, fix)

    done = total.of_tasks("done") + total.of_tasks("failed")
    mean = total.of_tasks("seconds") / max(done, 1)
    if straggler := total.tasks.get(total.straggler):
        evidence = f"threads waited for a few {total.straggler} tasks of up to {text.duration(straggler.longest)}"
        evidence += f", and the mean task took {_brief(mean)}"
        fix = "split the long tasks, or start them first with priority=; or let --adapt release the idle nodes"
        yield _Cause("straggler", lost.stragglers, evidence, fix)

    if mean < (enough := max(_SHORTEST_TASK, threads * _SCHEDULING_TIME)):
        evidence = f"the scheduler could not keep up with {done:,.0f} tasks of {_brief(mean)} each"
        fix = f"give each task {_brief(enough)} of work or more: make chunks larger, or pass a batch of items to each"
        yield _Cause("small-tasks", lost.scheduler, evidence, fix)


def _memory_and_transfers(total: Interval) -> Iterator[_Cause]:
    """Workers spill and fetch beside their tasks, so these count only as far as threads were otherwise idle."""
    lost = total.lost
    explained = lost.no_tasks + lost.few_tasks + lost.stragglers + lost.scheduler
    idle = max(0, total.of_nodes("threads") - total.of_nodes("busy") - explained)
    spilling = min(idle, lost.spilling)
    fetching = min(idle - spilling, lost.fetching)
    if spilling > _LEAST_SHARE * total.of_nodes("threads"):  # A worker that spills keeps its peers waiting for data.
        spilling, fetching = spilling + fetching, 0
    spilled = max(total.of_nodes("spilled"), total.of_nodes("on_disk"))
    evidence = f"workers spilled {text.size(spilled)} or paused for lack of memory"
    if total.memory_deaths:
        evidence = f"workers were killed for memory {text.count(total.memory_deaths, 'time')}"
        evidence += f", and spilled {text.size(spilled)}" * bool(spilled)
    fix = "ask for more --mem or more nodes, make chunks smaller, or persist less"
    yield _Cause("memory", spilling + lost.restarts * bool(total.memory_deaths), evidence, fix)

    cost = fetching + min(lost.shuffling, _waited(total))
    evidence = f"threads waited {_wall_time(total, cost)} each for data from other workers"
    fix = "avoid shuffles and rechunks, make results smaller, or use fewer workers with more --threads-per-worker"
    yield _Cause("transfer", cost, evidence, fix)


def _waited(total: Interval) -> float:
    return sum(max(0, min(node.busy, node.threads) - node.working) for node in total.nodes.values())


def _waiting(total: Interval, already_explained: float) -> _Cause:
    waited = max(0, _waited(total) - total.lost.shuffling)
    share = waited / max(total.of_nodes("busy"), waited, 1e-9)
    evidence = f"tasks, mostly {_costliest_task(total)}, used no CPU for {share:.0%} of their time"
    fix = "if they wait for files or a network, run more at once with --worker-option nthreads=N on fewer nodes"
    fix += " (but netCDF4 crashes in threads); if for a lock or the GIL, pass --threads-per-worker 1"
    return _Cause("waiting", waited - already_explained, evidence, fix)


def _slow_node(total: Interval) -> list[_Cause]:
    nodes = {name: node for name, node in total.nodes.items() if node.compared >= _TASKS_TO_COMPARE}
    slowness = {name: math.exp(node.slowness / node.compared) for name, node in nodes.items()}
    if len(slowness) < 2:
        return []
    name = max(slowness, key=slowness.__getitem__)
    ratio = slowness.pop(name) / statistics.median(slowness.values())
    if ratio < _SLOW_NODE:
        return []
    evidence = f"{name} took {ratio:.1f} times as long as the other nodes over tasks of the same names"
    fix = f"leave it out with --exclude={name}, and tell your administrators; on shared nodes, try --exclusive"
    return [_Cause("slow-node", min(nodes[name].busy, nodes[name].threads) * (1 - 1 / ratio), evidence, fix)]


def _idle_gpus(total: Interval) -> Iterator[_Cause]:
    idle = [node for node in total.nodes.values() if node.gpus and node.gpu_busy < _IDLE_GPU * node.gpus]
    if idle:
        use = sum(node.gpu_busy for node in idle) / sum(node.gpus for node in idle)
        with_tasks = 1 - total.lost.no_tasks / total.of_nodes("threads")
        held = text.hours(sum(node.gpus for node in idle), "GPU")
        evidence = f"GPUs were held for {held}, and were in use for {use:.0%} of that"
        fix = "move more of the work onto the GPUs, as with CuPy or cuDF; or if no task needs one, ask for none"
        yield _Cause("gpu-idle", sum(node.threads for node in idle) * with_tasks * (1 - use), evidence, fix)


def _brief(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.1 else text.duration(seconds)
