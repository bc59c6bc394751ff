"""A launcher has srun start this program on each node.

Its arguments are RUN_DIRECTORY TIMEOUT [local] [merged] [imports=DIRECTORY] [release=...]
"""

import os
import sys

from daskslurm.process import signals


def _check_python(release: str, local: bool) -> None:
    """Check the Python that --python names. The launcher explains each exit status, once for all nodes."""
    from daskslurm.protocol import message
    from daskslurm.report import deaths

    if message.release() != release:
        print(f"{sys.executable} has daskslurm {message.release()}, and the launcher {release}", file=sys.stderr)
        sys.exit(deaths.ANOTHER_RELEASE)
    if not local and "SLURM_NODEID" not in os.environ:
        sys.exit(deaths.NO_SLURM_VARIABLES)
    # The command's `python` must be this one.
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])


def main() -> None:
    signals.hold_warnings()
    directory, timeout, *flags = sys.argv[1:]
    values = {name: value for name, _, value in (flag.partition("=") for flag in flags)}
    if "imports" in values:
        from daskslurm.imports import hook

        hook.begin(values["imports"])
    if release := values.get("release"):
        _check_python(release, local="local" in flags)
    if "merged" in flags:  # Both streams go to one file, and only a single stream keeps their lines in order.
        os.dup2(1, 2)
    from pathlib import Path

    from daskslurm.agent.task import under_launcher
    from daskslurm.errors import DaskSlurmError
    from daskslurm.process import uptime
    from daskslurm.report import conclusion, job_log
    from daskslurm.rundir.paths import RunDirectory
    from daskslurm.slurm import task

    run = RunDirectory(Path(directory))
    own = task.local_task() if "local" in flags else task.read_task()
    try:
        result = uptime.run(under_launcher(run, own, float(timeout)))
        status = result.status
        if result.outcome:  # The launcher, which forwarded standard error, is dead.
            os.dup2(1, 2)
            conclusion.conclude(run, result.outcome)
    except DaskSlurmError as error:
        status = error.status
        if own.node_id == 0 and run.path.is_dir():
            conclusion.in_place_of_head(run, own.node, error)
        job_log.write(f"{own.node}: {error}")
    job_log.flush()
    os._exit(status)  # Tearing the interpreter down would only hold the node longer.


if __name__ == "__main__":
    main()
