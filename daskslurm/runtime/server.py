"""The fork server: imports Dask once, then forks the scheduler, the nannies' process and every worker.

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
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NoReturn

from daskslurm import codec
from daskslurm.errors import DaskSlurmError
from daskslurm.protocol.message import Message, encode
from daskslurm.protocol.roles import Exited, RoleFailed, Warn
from daskslurm.runtime import forks, preload, private_names
from daskslurm.runtime.private_names import Use
from daskslurm.runtime.spec import Spec


class Server:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        # A socket pair has no name, so no other process can ask for a fork.
        self._requests, self._requester = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._woken, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._private = {self._requests.fileno(), self._requester.fileno(), self._woken, self._wake}
        self._private |= {child.descriptor for child in spec.children.values()}
        self._on_exit: dict[int, Callable[[int], None]] = {}
        self._command_group = 0

    def serve(self) -> NoReturn:
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wake)
        for role, child in self._spec.children.items():
            pid = self._fork(partial(self._become, role), keep={child.descriptor, self._requester.fileno()})
            self._on_exit[pid] = partial(_tell_exit, child.descriptor)
        while True:
            readable, _, _ = select.select([0, self._requests.fileno(), self._woken], [], [])
            if 0 in readable:
                self._hear_agent()
            if self._woken in readable:
                self._reap()
            if self._requests.fileno() in readable:
                self._fork_worker()

    def _become(self, role: str) -> int:
        from daskslurm.runtime import roles

        return roles.run(role, self._spec, self._requester)

    def _fork(self, body: Callable[[], int], keep: set[int]) -> int:
        if pid := os.fork():
            return pid
        code = 1
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            for descriptor in self._private - keep:
                os.close(descriptor)
            gc.enable()
            code = body()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)

    def _fork_worker(self) -> None:
        _, (status, *passed), _, _ = socket.recv_fds(self._requests, 1, forks.MOST_DESCRIPTORS)
        self._private.add(status)
        pid = self._fork(partial(forks.run_child, passed), keep=set())
        for descriptor in passed:
            os.close(descriptor)
        forks.write_number(status, pid)
        self._on_exit[pid] = partial(self._tell_nanny, status)

    def _tell_nanny(self, status: int, code: int) -> None:
        forks.write_number(status, code)
        self._private.remove(status)
        os.close(status)

    def _reap(self) -> None:
        os.read(self._woken, 4096)
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if tell := self._on_exit.pop(ended[0], None):
                    tell(os.waitstatus_to_exitcode(ended[1]))

    def _hear_agent(self) -> None:
        """The agent names the command's process group. If it says nothing it is dead, and we clean up."""
        if said := os.read(0, 4096).split():
            self._command_group = int(said[-1])
            return
        command = [-self._command_group] if self._command_group else []
        for pid in [*self._on_exit, *command]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        shutil.rmtree(self._spec.spill, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)


def _tell_agent(descriptor: int, message: Message) -> None:
    with suppress(OSError):
        os.write(descriptor, encode(message))


def _tell_exit(descriptor: int, code: int) -> None:
    _tell_agent(descriptor, Exited(code))


def _load(spec: Spec, agent: int) -> Spec:
    preload.load_dask(spec)
    private_names.require(Use.CONFIG)
    if spec.shared.fork and (warning := private_names.warning(Use.FORKING, "workers are spawned, which is slower")):
        _tell_agent(agent, Warn(warning))
        spec = replace(spec, shared=replace(spec.shared, fork=False))
    preload.load(spec)
    return spec


def main() -> NoReturn:
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # some sites send these to every process of a job
        signal.signal(number, lambda *_: None)
    spec = codec.load(Spec, json.loads(sys.stdin.buffer.readline()))
    # Collecting finds nothing during imports, and after a fork it would copy every page that it visits.
    gc.disable()
    agent = next(iter(spec.children.values())).descriptor
    try:
        with preload.through_import_cache(spec):
            spec = _load(spec, agent)
    except DaskSlurmError as error:
        _tell_agent(agent, RoleFailed(error.cause, error.fix, error.status))
        sys.exit(error.status)
    gc.freeze()
    Server(spec).serve()


if __name__ == "__main__":
    main()
