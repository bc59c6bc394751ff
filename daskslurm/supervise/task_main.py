"""The program that a launcher has srun start on each node: RUN_DIRECTORY TIMEOUT [local] [merged]"""

import os
import sys

from daskslurm.supervise import signals


def main() -> None:
    signals.hold_warnings()
    directory, timeout, *flags = sys.argv[1:]
    if "merged" in flags:  # they end in one file, and only one stream keeps them in order
        os.dup2(1, 2)
    import asyncio
    from pathlib import Path

    from daskslurm.errors import DaskSlurmError
    from daskslurm.rundir.paths import RunDirectory
    from daskslurm.slurm import task
    from daskslurm.supervise import aftermath, logs, node

    run, own = RunDirectory(Path(directory)), task.local_task() if "local" in flags else task.read_task()
    try:
        ending = asyncio.run(node.under_launcher(run, own, float(timeout)))
        status = ending.status
        if ending.outcome:  # the launcher, which passed standard error on, is dead
            os.dup2(1, 2)
            aftermath.conclude(run, ending.outcome)
    except DaskSlurmError as error:
        status = error.status
        if own.node_id == 0 and run.path.is_dir():
            aftermath.in_place_of_head(run, own.node, error)
        logs.write(f"{own.node}: {error}")
    os._exit(status)  # tearing the interpreter down would only keep the node longer


if __name__ == "__main__":
    main()
