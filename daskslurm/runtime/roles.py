"""The start of a process that the fork server has made for a role."""

import os
import socket
import traceback

import dask
from distributed.security import Security

from daskslurm.errors import DaskSlurmError, Status, UsageError
from daskslurm.process.uptime import UptimeLoop
from daskslurm.protocol.link import Link
from daskslurm.protocol.roles import Forked, RoleFailed
from daskslurm.runtime import mig, workers_role
from daskslurm.runtime.nanny import GivenUp
from daskslurm.runtime.spec import SCHEDULER, Spec


def run(role: str, spec: Spec, server: socket.socket) -> int:
    child = spec.children[role]
    os.set_inheritable(child.descriptor, False)
    os.environ.clear()
    os.environ.update(child.environ)
    mig.answer_for_whole_gpus()
    # Not asyncio.run: on its way out it waits for every task, and a stuck comm would hold the node.
    return UptimeLoop().run_until_complete(_serve(role, spec, server))


async def _serve(role: str, spec: Spec, server: socket.socket) -> int:
    agent = await Link.over(socket.socket(fileno=os.dup(spec.children[role].descriptor)))
    agent.send(Forked())
    try:
        _refresh_config()
        security = Security(require_encryption=spec.shared.protocol == "tls")
        if role == SCHEDULER:
            from daskslurm.runtime import scheduler_role

            await scheduler_role.serve(spec, agent, security)
        else:
            await workers_role.serve(spec, agent, security, server)
        return 0
    except GivenUp as error:
        agent.send(error.message)
        return 1
    except DaskSlurmError as error:
        agent.send(RoleFailed(error.cause, error.fix, error.status))
        return 1
    except Exception as error:
        traceback.print_exc()
        who = "the scheduler" if role == SCHEDULER else "a worker"
        fix = "see the log; check preloads, plugins and the --set and --option values for this role"
        agent.send(RoleFailed(f"{who} failed: {_innermost(error)}", fix, Status.DIED))
        return 1
    finally:
        await agent.flush_and_close()


def _refresh_config() -> None:
    """In the order of a fresh start: a plain refresh lets an empty section wipe out its defaults."""
    try:
        dask.config.refresh(defaults=[])
    except AttributeError as error:  # Dask's own nannies fail on such a file too
        fix = "remove its empty sections, such as a `scheduler:` with nothing under it"
        raise UsageError(f"Dask cannot read one of its config files: {error}", fix) from None
    for defaults in reversed(dask.config.defaults):
        dask.config.update(dask.config.config, defaults, priority="old")


def _innermost(error: BaseException) -> str:
    """Dask wraps whatever goes wrong in "failed to start"."""
    while error.__cause__ and "failed to start" in str(error):
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
