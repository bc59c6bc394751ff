"""Whether the job is about to end."""

import os
from pathlib import Path

from daskslurm.rundir import paths


def ending() -> bool:
    """Return whether the job is about to end, so that the command or a task can save its work.

    It turns true `--grace` before the time limit, but not in the job's first half. It also does on pre-emption with a
    grace time, and on SIGUSR1 or SIGUSR2. Outside a job it is false; a notebook uses `Cluster.ending`.

    Example:
        ```python
        for batch in batches:
            if daskslurm.ending():
                save(state)
                sys.exit(99)  # In the command, with --max-requeues, this has the job start again.
            process(batch)
        ```
    """
    local = os.environ.get(paths.ENDING_VARIABLE)
    if local and os.path.isdir(os.path.dirname(local)):  # The command may have passed the variable to another node.
        return os.path.exists(local)
    run = os.environ.get(paths.RUN_VARIABLE)
    return bool(run and paths.RunDirectory(Path(run)).ending_flag.exists())
