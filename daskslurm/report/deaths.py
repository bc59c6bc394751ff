"""Say how a worker or an agent died, and what to do about it."""

from daskslurm import text
from daskslurm.errors import DaskSlurmError, Status
from daskslurm.protocol.roles import Death, DeathCause, WorkerGivenUp
from daskslurm.slurm.step import TaskEnd

# An agent that has no link says what is wrong by its exit status.
NO_RUN_DIRECTORY, ANOTHER_RELEASE, NO_SLURM_VARIABLES = 72, 76, 78
MORE_MEMORY = "ask Slurm for more with --mem, or use smaller chunks or fewer --workers-per-node"
SHARED_HOME = "set DASKSLURM_HOME to a directory that all nodes see"
OPEN_PORTS = "nodes must reach each other on any TCP port: check firewalls and routes"
ASK_ADMINISTRATORS = "ask your administrators about this node"


def describe(death: Death) -> str:
    match death.cause:
        case DeathCause.EXITED:
            return text.ending(death.exit_code)
        case DeathCause.CUT_OFF:
            return "lost its connection to the scheduler"
        case DeathCause.OVER_LIMIT:
            return f"ran out of memory (its limit is {text.size(death.limit)})"
        case DeathCause.OUT_OF_MEMORY:
            return f"was killed as the node ran out of memory (the job may use {text.size(death.limit)} there)"
        case DeathCause.SILENT:
            return f"was silent for over {text.duration(death.limit)} (Dask's worker-ttl)"
        case DeathCause.HOLDS_GPU:
            return f"holds the GPU memory of {death.neighbour}"


def is_out_of_memory(death: Death) -> bool:
    return death.cause in (DeathCause.OVER_LIMIT, DeathCause.OUT_OF_MEMORY)


def worker_given_up(message: WorkerGivenUp) -> DaskSlurmError:
    death, fix = message.death, "see the log for what kills it"
    if is_out_of_memory(death):
        fix = MORE_MEMORY
    elif death.cause is DeathCause.CUT_OFF:
        fix = "check the network between them"
    if not message.times:
        return DaskSlurmError(f"a worker {describe(death)} while it started", fix, Status.DIED)
    often = f"{message.times} times within {message.window / 60:g} minutes"
    return DaskSlurmError(f"a worker died {often}; last it {describe(death)}", fix, Status.DIED)


def python_failed(end: TaskEnd, last_line: str) -> DaskSlurmError:
    """Return the error for a `--python` command that ended before its agent joined."""
    if end.status == NO_RUN_DIRECTORY:
        return DaskSlurmError("--python does not see the run directory", f"{SHARED_HOME}, and bind it into the image")
    if end.status in (None, ANOTHER_RELEASE, NO_SLURM_VARIABLES, Status.NOT_READY):
        return agent_ended(end, joined=False)
    fix = "check that its program and image are on every node, and that this release of daskslurm is installed there"
    return DaskSlurmError(f"--python could not start daskslurm: {last_line or end.words}", fix)


def agent_ended(end: TaskEnd, joined: bool) -> DaskSlurmError:
    if end.status == ANOTHER_RELEASE:
        return DaskSlurmError("--python has another release of daskslurm", "install the same one in both places")
    if end.status == NO_SLURM_VARIABLES:
        return DaskSlurmError("--python drops Slurm's variables", "leave out flags such as --cleanenv and --containall")
    if end.status == NO_RUN_DIRECTORY:
        return DaskSlurmError("this node does not see the run directory", SHARED_HOME)
    if end.status == Status.NOT_READY:
        return DaskSlurmError("the agent cannot reach the head", OPEN_PORTS, Status.NOT_READY)
    if end.out_of_memory:
        return DaskSlurmError("the agent was killed as the node ran out of memory", MORE_MEMORY, Status.DIED)
    if joined or end.status is None:
        return DaskSlurmError(f"the agent died ({end.words})", ASK_ADMINISTRATORS, Status.DIED)
    fix = "see its error above; every node must see this Python environment, with daskslurm in it"
    return DaskSlurmError(f"the agent could not start ({end.words})", fix)
