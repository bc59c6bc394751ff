"""Time empty tasks with the journal and without it, in turn on one cluster: COUNT REPEATS."""

import json
import statistics
import sys
import time

from distributed import Client

HOOKS = ("task_ran", "worker_reported", "sample")


def keep_journal(is_on, dask_scheduler):
    """The product has no such switch, so the recorder's methods are replaced."""
    from daskslurm.rundir.journal import Interval

    recorder = dask_scheduler.journal
    for name in HOOKS:
        vars(recorder).pop(name, None)
        if not is_on:
            setattr(recorder, name, Interval if name == "sample" else lambda *_: None)


def time_hooks(dask_scheduler):
    """Count the recorder's own seconds, which the machine's noise does not hide."""
    recorder = dask_scheduler.journal

    def timed(method):
        def call(*arguments):
            began = time.thread_time()
            result = method(*arguments)
            recorder.seconds += time.thread_time() - began
            return result

        return call

    recorder.seconds = 0
    for name in HOOKS:
        setattr(recorder, name, timed(getattr(recorder, name)))


def seconds_for(client, count):
    began = time.monotonic()
    client.gather(client.map(abs, range(count), pure=False))
    taken = time.monotonic() - began
    while client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)):
        time.sleep(0.5)
    return taken


if __name__ == "__main__":
    client, (count, repeats) = Client(), map(int, sys.argv[1:])
    times = {True: [], False: []}
    for is_on in [one for turn in range(repeats) for one in (turn % 2 == 0, turn % 2 == 1)]:
        client.run_on_scheduler(keep_journal, is_on)
        times[is_on].append(seconds_for(client, count))
    client.run_on_scheduler(keep_journal, True)
    client.run_on_scheduler(time_hooks)
    taken = seconds_for(client, count // 2)
    share = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.journal.seconds) / taken
    found = {
        "seconds with the journal": statistics.median(times[True]),
        "seconds without": statistics.median(times[False]),
    }
    print("FOUND", json.dumps(found | {"% of the time in its hooks": 100 * share}))
