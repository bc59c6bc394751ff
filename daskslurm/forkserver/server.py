"""The fork server imports Dask once, then forks the scheduler, the nannies' process and every worker.

It starts no thread and no event loop, and never loads CUDA or UCX, so that what it forks is clean.
"""

import gc
import json
import os
import select
import shutil
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NoReturn

from daskslurm import codec, compat
from daskslurm.compat import Feature
from daskslurm.errors import DaskSlurmError
from daskslurm.forkserver import preload
from daskslurm.process import orphans
from daskslurm.protocol.message import Message, encode
from daskslurm.protocol.roles import Exited, RoleFailed, Warn
from daskslurm.protocol.spec import Spec
from daskslurm.worker import forks


class Server:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        # A socket pair has no name, so no other process can ask for a fork.
        self._requests, self._requester = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._woken, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._private = {self._woken, self._wake}
        self._private |= {child.descriptor for child in spec.children.values()}
        self._on_exit: dict[int, Callable[[int], None]] = {}
        self._command_group = 0

    def serve(self) -> NoReturn:
        orphans.adopt()
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wake)
        for role, child in self._spec.children.items():
            pid = self._fork(partial(self._run_role, role), link=child.descriptor)
            self._on_exit[pid] = partial(_report_role_exit, child.descriptor)
        while True:
            readable, _, _ = select.select([0, self._requests.fileno(), self._woken], [], [])
            if 0 in readable:
                self._read_from_agent()
            if self._woken in readable:
                self._reap()
            if self._requests.fileno() in readable:
                self._serve_nannies()

    def _run_role(self, role: str) -> int:
        from daskslurm.forkserver import roles

        return roles.run(role, self._spec, self._requester)

    def _fork(self, body: Callable[[], int], link: int | None = None) -> int:
        """Run `body` in a child. A role keeps its `link` to the agent, and may ask for forks."""
        if pid := os.fork():
            return pid
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self._requests.close()
        if link is None:
            self._requester.close()
        for descriptor in self._private - {link}:
            os.close(descriptor)
        gc.enable()
        sys.exit(body())  # Python's own exit runs atexit handlers, and flushes the files that are still open.

    def _serve_nannies(self) -> None:
        request, descriptors, _, _ = socket.recv_fds(self._requests, 1, forks.MAX_DESCRIPTORS)
        if request == forks.SPAWNED_WORKER_ENDED:
            orphans.end(self._on_exit)
            return
        status, *passed = descriptors
        self._private.add(status)
        pid = self._fork(partial(forks.run_child, passed))
        for descriptor in passed:
            os.close(descriptor)
        forks.write_number(status, pid)
        self._on_exit[pid] = partial(self._report_worker_exit, status)

    def _report_worker_exit(self, status: int, code: int) -> None:
        forks.write_number(status, code)
        self._private.remove(status)
        os.close(status)

    def _reap(self) -> None:
        os.read(self._woken, 4096)
        reports = []
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if on_exit := self._on_exit.pop(ended[0], None):
                    reports.append(partial(on_exit, os.waitstatus_to_exitcode(ended[1])))
        if reports:  # A worker's programs end before it is restarted.
            orphans.end(self._on_exit)
        for report in reports:
            report()

    def _read_from_agent(self) -> None:
        """Read the command's process group from the agent. At the end of input the agent is dead, so clean up."""
        if words := os.read(0, 4096).split():
            self._command_group = int(words[-1])
            return
        command = [-self._command_group] if self._command_group else []
        for pid in [*self._on_exit, *command]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        orphans.end(())
        shutil.rmtree(self._spec.spill, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)


def _send_to_agent(descriptor: int, message: Message) -> None:
    with suppress(OSError):
        os.write(descriptor, encode(message))


def _report_role_exit(descriptor: int, code: int) -> None:
    _send_to_agent(descriptor, Exited(code))


def _load(spec: Spec, agent: int) -> Spec:
    preload.load_dask(spec)
    compat.require(Feature.CONFIG)
    if spec.shared.fork and (warning := compat.warning(Feature.FORKING, "workers are spawned, which is slower")):
        _send_to_agent(agent, Warn(warning))
        spec = replace(spec, shared=replace(spec.shared, fork=False))
    preload.load(spec)
    return spec


def main() -> NoReturn:
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # Some sites send these to every process of a job.
        signal.signal(number, lambda *_: None)
    spec = codec.load(Spec, json.loads(sys.stdin.buffer.readline()))
    # Collecting finds nothing during imports, and after a fork it would copy every page that it visits.
    gc.disable()
    agent = next(iter(spec.children.values())).descriptor
    try:
        with preload.through_import_cache(spec), preload.without_arrow_thread():
            spec = _load(spec, agent)
    except DaskSlurmError as error:
        _send_to_agent(agent, RoleFailed(error.cause, error.fix, error.status))
        sys.exit(error.status)
    gc.freeze()
    Server(spec).serve()


if __name__ == "__main__":
    main()
