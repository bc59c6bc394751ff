"""The scheduler's process and the nannies' process start here, once they are forked."""

import os
import socket
import traceback

import dask
from distributed.security import Security

from daskslurm import text
from daskslurm.errors import DaskSlurmError, Status, UsageError
from daskslurm.process import orphans
from daskslurm.process.uptime import UptimeLoop
from daskslurm.protocol.link import Link
from daskslurm.protocol.roles import Forked, RoleFailed
from daskslurm.protocol.spec import SCHEDULER, Spec
from daskslurm.worker import main as worker_main
from daskslurm.worker import mig
from daskslurm.worker.nanny import WorkerKeepsDying


def run(role: str, spec: Spec, server: socket.socket) -> int:
    child = spec.children[role]
    os.set_inheritable(child.descriptor, False)
    os.environ.clear()
    os.environ.update(child.environ)
    orphans.mark_descendants()
    mig.patch_memory_query()
    # asyncio.run would wait for every task as it returns, and a stuck comm would hold the node.
    return UptimeLoop().run_until_complete(_serve(role, spec, server))


async def _serve(role: str, spec: Spec, server: socket.socket) -> int:
    agent = await Link.over(socket.socket(fileno=os.dup(spec.children[role].descriptor)))
    agent.send(Forked())
    try:
        _refresh_config()
        security = Security(require_encryption=spec.shared.protocol == "tls")
        if role == SCHEDULER:
            from daskslurm.scheduler import main as scheduler_main

            await scheduler_main.serve(spec, agent, security)
        else:
            await worker_main.serve(spec, agent, security, server)
        return 0
    except WorkerKeepsDying as error:
        agent.send(error.message)
        return 1
    except Exception as error:
        if isinstance(cause := _innermost(error), DaskSlurmError):
            agent.send(RoleFailed(cause.cause, cause.fix, cause.status))
            return 1
        traceback.print_exc()
        who = "the scheduler" if role == SCHEDULER else "a worker"
        fix = "see the log; check preloads, plugins and the --set and --option values for this role"
        agent.send(RoleFailed(f"{who} failed: {text.exception(cause)}", fix, Status.DIED))
        return 1
    finally:
        await agent.flush_and_close()


def _refresh_config() -> None:
    """Reload Dask's config as at import. A plain refresh lets an empty section wipe out its defaults."""
    try:
        dask.config.refresh(defaults=[])
    except AttributeError as error:  # Dask's own nannies fail on such a file too.
        fix = "remove its empty sections, such as a `scheduler:` with nothing under it"
        raise UsageError(f"Dask cannot read one of its config files: {error}", fix) from None
    for defaults in reversed(dask.config.defaults):
        dask.config.update(dask.config.config, defaults, priority="old")


def _innermost(error: BaseException) -> BaseException:
    """Return the cause of the RuntimeError in which each of Dask's servers wraps an error of its start."""
    while error.__cause__ and "failed to start" in str(error):
        error = error.__cause__
    return error
