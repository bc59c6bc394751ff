"""The start of a process that the fork server has made for a role."""

import asyncio
import os
import socket
import traceback

import dask
from distributed.security import Security

from daskslurm.errors import DaskSlurmError, Status
from daskslurm.link import Link
from daskslurm.runtime import mig, nannies
from daskslurm.runtime.spec import SCHEDULER, Spec


def run(role: str, spec: Spec, server: socket.socket) -> int:
    child = spec.children[role]
    os.set_inheritable(child.descriptor, False)
    os.environ.clear()
    os.environ.update(child.environ)
    dask.config.refresh()
    mig.answer_for_whole_gpus()
    # Not asyncio.run: on its way out it waits for every task, and a stuck comm would hold the node.
    return asyncio.new_event_loop().run_until_complete(_serve(role, spec, server))


async def _serve(role: str, spec: Spec, server: socket.socket) -> int:
    agent = await Link.over(socket.socket(fileno=os.dup(spec.children[role].descriptor)))
    agent.send("forked")
    try:
        security = Security(require_encryption=spec.shared.protocol == "tls")
        if role == SCHEDULER:
            from daskslurm.runtime import scheduler

            await scheduler.serve(spec, agent, security)
        else:
            await nannies.serve(spec, agent, security, server)
        return 0
    except DaskSlurmError as error:
        code = error.code if isinstance(error, nannies.WorkerDied) else 0
        agent.send("failed", cause=error.cause, fix=error.fix, status=error.status, code=code)
        return 1
    except Exception as error:
        traceback.print_exc()
        who = "the scheduler" if role == SCHEDULER else "a worker"
        fix = "see the log; check preloads, plugins and the --set and --option values for this role"
        agent.send("failed", cause=f"{who} failed: {_innermost(error)}", fix=fix, status=Status.DIED)
        return 1
    finally:
        await agent.flush_and_close()


def _innermost(error: BaseException) -> str:
    """Dask wraps whatever goes wrong in "failed to start"."""
    while error.__cause__ and "failed to start" in str(error):
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
