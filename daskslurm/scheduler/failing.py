"""The scheduler can fail a task itself, as Dask does for a KilledWorker."""

import pickle
import time

import distributed
from distributed.scheduler import TaskState


def fail_task(scheduler: distributed.Scheduler, task: TaskState, error: Exception) -> None:
    """Fail a task if it runs or is ready to. Any client must be able to import the error's class."""
    if task.state not in ("processing", "queued", "no-worker"):
        return
    stimulus = f"daskslurm-fail-{time.time()}"
    where = {"worker": task.processing_on.address} if task.processing_on else {}
    details = {"exception": pickle.dumps(error), "exception_text": repr(error), "cause": task.key, **where}
    scheduler.transitions(scheduler.transition(task.key, "erred", stimulus, **details), stimulus)
    scheduler.stimulus_queue_slots_maybe_opened(stimulus_id=stimulus)
