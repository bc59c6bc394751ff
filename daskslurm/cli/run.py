import os
from typing import NoReturn

import click

from daskslurm.cli import flags, output


@click.command("run", context_settings=flags.TAKES_COMMAND)
@click.option("--timeout", metavar="DURATION", default="10m", help="Wait this long for the cluster.  [default: 10m]")
@click.argument("words", metavar="[JOB] -- COMMAND...", nargs=-1, type=click.UNPROCESSED)
def command(words: tuple[str, ...], timeout: str) -> NoReturn:
    """Run a command here, with Client() connected to a cluster.

    The cluster stays up afterwards. The exit status is the command's.

    \b
    Example:
      daskslurm run ocean -- python job.py
    """
    import signal

    from daskslurm.errors import DaskSlurmError, Status
    from daskslurm.head.command import check
    from daskslurm.jobs import lookup, waiting
    from daskslurm.process import environment, program
    from daskslurm.report import dashboard
    from daskslurm.rundir import paths
    from daskslurm.settings import kinds

    job, argv = flags.job_and_command(words, "run", lambda _: True)
    seconds = kinds.parse(kinds.TIMEOUT, timeout, "--timeout")
    check(argv, None)
    found = lookup.find(job)
    with output.progress(f"job {found.job.id}") as show:
        current, ready = waiting.until_ready(found, seconds, show)
    assert current.run
    link = dashboard.link(ready, dashboard.template() or ready.link_template)
    environ = environment.for_client(ready.address, link, program.client_name(argv, os.getcwd()))
    environ |= {paths.HOME_VARIABLE: str(paths.home()), paths.ENDING_VARIABLE: str(current.run.ending_flag)}
    if hold := waiting.hold(current)[1]:  # The command keeps the cluster up, should its owner end first.
        hold.set_inheritable(True)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(argv[0], argv, environ)
    except OSError as error:
        cause = f"the command {argv[0]!r} cannot be executed: {error.strerror}"
        raise DaskSlurmError(
            cause, "check its first line, which must name an interpreter", Status.NOT_EXECUTABLE
        ) from None
