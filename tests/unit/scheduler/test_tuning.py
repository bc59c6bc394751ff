import asyncio
import gc
import time

import dask
import distributed
import pytest
from distributed import versions

from daskslurm.scheduler import tuning

LOCAL = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}


def test_workers_with_the_same_packages_are_compared_once_and_another_is_still_reported(monkeypatch):
    compared, compare = [], versions.error_message

    def count(scheduler, workers, *args, **kwargs):
        compared.append((len(workers), (answer := compare(scheduler, workers, *args, **kwargs))["warning"]))
        return answer

    monkeypatch.setattr(versions, "error_message", count)
    monkeypatch.setattr(gc, "set_threshold", lambda *_: None)

    async def main():
        async with distributed.Scheduler(**LOCAL) as scheduler:
            tuning.apply(scheduler)

            def worker():
                return distributed.Worker(scheduler.address, nthreads=1, **LOCAL)

            async with worker(), worker(), worker():
                usual = versions.get_versions()
                other = usual | {"packages": usual["packages"] | {"toolz": "0.1"}}
                with monkeypatch.context() as patch:
                    patch.setattr("distributed.worker.get_versions", lambda: other)
                    odd = await worker()
                async with worker():
                    await scheduler.remove_worker(odd.address, stimulus_id="test", expected=True)
                    await odd.close()
                    async with worker():
                        pass

    asyncio.run(asyncio.wait_for(main(), 60))
    assert [(count, "toolz" in warning) for count, warning in compared] == [(1, False)] * 3 + [(2, True)] * 2 + [
        (1, False)
    ]


@pytest.mark.parametrize(
    ("seconds", "size", "saturation", "fan_in", "most"),
    [
        (0, 1, 1.1, 0, 8),
        (0, 1, 1.1, 20, 8),
        (0, 1, 1.1, 1, 2),
        (0.003, 1, 1.1, 0, 2),
        (0, 10**5, 1.1, 0, 2),
        (0, 1, 3, 0, 3),
    ],
)
def test_a_worker_holds_more_tasks_only_while_they_are_tiny(monkeypatch, seconds, size, saturation, fan_in, most):
    monkeypatch.setattr(versions, "error_message", versions.error_message)
    monkeypatch.setattr(gc, "set_threshold", lambda *_: None)
    if not seconds:  # On a busy machine, any task can take milliseconds.
        monkeypatch.setattr(tuning, "_TINY_SECONDS", 1)
        monkeypatch.setattr(tuning, "_MOST_RECENT_SECONDS", 10)
    held = []

    class Watch(distributed.SchedulerPlugin):
        def transition(self, *args, **kwargs):
            held.extend(sum(one.key[0] == "a" for one in worker.processing) for worker in self.workers.values())

    def task(number):
        time.sleep(seconds)
        return bytes(size)

    graph = {("a", number): (task, number) for number in range(200)}
    starts = range(0, 200, fan_in) if fan_in else ()
    last = {("b", start): (len, list(graph)[start : start + fan_in]) for start in starts}
    graph |= last

    async def main():
        async with distributed.Scheduler(**LOCAL) as scheduler:
            tuning.apply(scheduler)
            Watch.workers = scheduler.workers
            scheduler.add_plugin(Watch())
            async with (
                distributed.Worker(scheduler.address, nthreads=1, **LOCAL),
                distributed.Client(scheduler.address, asynchronous=True) as client,
            ):
                await distributed.wait(client.get(graph, list(last or graph), sync=False))
            assert saturation == scheduler.WORKER_SATURATION

    with dask.config.set({"distributed.scheduler.worker-saturation": saturation}):
        asyncio.run(asyncio.wait_for(main(), 60))
    assert max(held) == most
