"""The program that a launcher has srun start on each node: RUN_DIRECTORY TIMEOUT [local] [merged]"""

import os
import sys

from daskslurm.process import signals


def main() -> None:
    signals.hold_warnings()
    directory, timeout, *flags = sys.argv[1:]
    if "merged" in flags:  # they end in one file, and only one stream keeps them in order
        os.dup2(1, 2)
    from pathlib import Path

    from daskslurm.agent.task import under_launcher
    from daskslurm.errors import DaskSlurmError
    from daskslurm.process import uptime
    from daskslurm.report import conclusion, job_log
    from daskslurm.rundir.paths import RunDirectory
    from daskslurm.slurm import task

    run, own = RunDirectory(Path(directory)), task.local_task() if "local" in flags else task.read_task()
    try:
        result = uptime.run(under_launcher(run, own, float(timeout)))
        status = result.status
        if result.outcome:  # the launcher, which passed standard error on, is dead
            os.dup2(1, 2)
            conclusion.conclude(run, result.outcome)
    except DaskSlurmError as error:
        status = error.status
        if own.node_id == 0 and run.path.is_dir():
            conclusion.in_place_of_head(run, own.node, error)
        job_log.write(f"{own.node}: {error}")
    job_log.flush()
    os._exit(status)  # tearing the interpreter down would only keep the node longer


if __name__ == "__main__":
    main()
