"""Messages between the scheduler and a worker go at once, where Dask waits 5 ms and 2 ms to gather more.

A worker holds only a few tasks at a time, so with short ones it would stand idle for most of that wait.
Whatever one turn of an event loop has to say still goes as one batch.
"""

import distributed


def send_at_once(worker: distributed.Worker) -> None:
    worker.batched_stream.interval = 0


class SendAtOnce(distributed.SchedulerPlugin):
    name = "daskslurm-send-at-once"

    def add_worker(self, scheduler: distributed.Scheduler, worker: str) -> None:
        if stream := scheduler.stream_comms.get(worker):
            stream.interval = 0
