"""The start's time-outs, and why a node has missed one."""

from daskslurm import text
from daskslurm.errors import DaskSlurmError, Status
from daskslurm.head import endings
from daskslurm.head.actions import ListLogs, Step
from daskslurm.head.state import HeadState, Stage
from daskslurm.report.deaths import OPEN_PORTS, SHARED_HOME

# With --min-nodes, stragglers are left at this share of --start-timeout, so that the rest can still finish.
_STRAGGLERS_LEFT_AT = {Stage.GATHERING: 0.5, Stage.PROBING: 0.6, Stage.STARTING_WORKERS: 0.9}
_LIST_LOGS_EVERY = 1.0


def check(step: Step) -> None:
    state, timeout = step.state, step.state.settings.start_timeout
    if state.stage is Stage.MEASURING:
        if step.now > state.stage_began + (len(state.startup.measured) + 1) * state.settings.node_timeout:
            cause = f"the scheduler did not measure {text.count(len(state.startup.measured), 'link')} in time"
            endings.fail_head(step, DaskSlurmError(cause))
        return
    if state.stage is Stage.GATHERING and step.now > state.startup.logs_listed_at + _LIST_LOGS_EVERY:
        state.startup.logs_listed_at = float("inf")  # It is set again when the answer comes.
        step.do(ListLogs())
    # A stage that began late still gets half of what was left.
    stragglers_left_at = max(_STRAGGLERS_LEFT_AT.get(state.stage, 1) * timeout, (state.stage_began + timeout) / 2)
    if step.now >= timeout or (step.now >= stragglers_left_at and endings.can_spare(state, state.awaited)):
        errors = {name: DaskSlurmError(*_explain(state, name), Status.NOT_READY) for name in sorted(state.awaited)}
        endings.fail_nodes(step, errors)


def _explain(state: HeadState, name: str) -> tuple[str, str]:
    """Return the cause and the fix, as far as the head can tell."""
    within = f"within {text.duration(state.settings.start_timeout)}"
    slow = "see the log; on a slow file system, raise --start-timeout"
    if not state.nodes[name].linked and name in state.startup.logs_seen:
        return f"the agent started, but did not reach the head {within}", OPEN_PORTS
    if not state.nodes[name].linked:
        cause = f"no agent reported {within}: it never started, or does not see the run directory"
        return cause, f"check the node with `srun -w NODE hostname`, and {SHARED_HOME}"
    if state.stage is Stage.GATHERING:
        return f"the agent could not examine its node {within}", "look for a hung mount or GPU driver there"
    if state.stage is Stage.STARTING_WORKERS:
        return f"workers did not reach the scheduler {within}", f"{slow}; {OPEN_PORTS}"
    return f"not ready {within}", slow
