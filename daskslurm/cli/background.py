"""A launcher in the background. It reads its settings as a line of JSON, and answers with its run or an error."""

import json
import os
import signal
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import IO, NoReturn

from daskslurm import codec
from daskslurm.cli import start
from daskslurm.errors import DaskSlurmError
from daskslurm.jobs import control
from daskslurm.process import signals
from daskslurm.report import conclusion
from daskslurm.rundir.paths import RunDirectory
from daskslurm.settings.options import Settings


def _stop_with(caller: IO[bytes], run: Future[RunDirectory]) -> None:
    """Once the caller has died, the cluster ends with its last holder, or at once if its head does not answer."""
    with suppress(OSError):
        if caller.readline():
            return
    with suppress(DaskSlurmError):
        if run.done() and control.release(run.result()):
            return
    os.kill(os.getpid(), signal.SIGINT)


def _announce(run: RunDirectory) -> None:
    output = os.open(run.launcher_output, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    print(json.dumps({"run": str(run.path)}), flush=True)
    os.dup2(output, 1)
    os.dup2(output, 2)


def main() -> NoReturn:
    signals.hold_warnings()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # The caller may have been ignoring it.
    caller = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # Otherwise srun would read the caller's socket.
    request = json.loads(caller.readline())
    run: Future[RunDirectory] = Future()
    threading.Thread(target=_stop_with, args=(caller, run), daemon=True).start()

    def announce(opened: RunDirectory) -> None:
        run.set_result(opened)
        _announce(opened)

    try:
        result = start.in_background(
            codec.load(Settings, request["settings"]), request["command"], request["notebook_memory"], announce
        )
        assert result.run and result.outcome
        status = conclusion.conclude(result.run, result.outcome)
    except DaskSlurmError as error:
        print(json.dumps({"error": error.args}), flush=True)
        status = error.status
    os._exit(status)


if __name__ == "__main__":
    main()
