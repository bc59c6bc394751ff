"""The head adds what the jobs hold to the scheduler's totals, and stores them every few seconds."""

from dataclasses import replace

from daskslurm.head.actions import ClusterStep, StoreJournal
from daskslurm.rundir import journal
from daskslurm.rundir.journal import Interval

_STORE_EVERY = 4.5  # With the scheduler's own pause, less than 10 s are ever unstored.


def add(step: ClusterStep, totals: Interval) -> None:
    state, own = step.state, step.state.journal
    now, before = state.age + step.now, own.latest or Interval()
    cores, gpus = (count * now for count in state.held())
    for job in state.autoscale.history:
        cores, gpus = cores + job.cores * job.held_for(step.now), gpus + job.gpus * job.held_for(step.now)
    start = (own.latest or own.total).end
    interval = replace(
        totals,
        start=start,
        end=round(now, 3),
        cores=cores - own.total.cores - before.cores,
        gpus=gpus - own.total.gpus - before.gpus,
        memory_deaths=own.memory_deaths,
        jobs={job.id: (start, round(now, 3)) for job in state.autoscale.live if job.capacity},
    )
    own.latest = journal.merge([own.latest, interval]) if own.latest else interval
    own.memory_deaths = 0
    if now >= own.total.end + _STORE_EVERY or not own.stored or state.shutdown.decided:
        store(step)


def store(step: ClusterStep) -> None:
    own = step.state.journal
    if not own.latest:
        return
    own.total, own.stored, own.latest = own.so_far(), [*own.stored, own.latest], None
    if len(own.stored) > journal.MOST_INTERVALS:
        own.stored = [*journal.compact(own.stored[:-1]), own.stored[-1]]
    step.do(StoreJournal(tuple(own.stored)))
