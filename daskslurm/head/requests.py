"""Requests from outside: `status`, `down`, `scale`, and the holds of `Cluster` objects. A bad one ends nothing."""

import math
from dataclasses import replace

from daskslurm import codec, text
from daskslurm.errors import DaskSlurmError, Status
from daskslurm.head import endings, usage
from daskslurm.head.actions import AnswerRequest, ClusterStep
from daskslurm.head.autoscale import admission, groups, resizing, status
from daskslurm.head.state import LoadQuery, Stage
from daskslurm.process.optional import optional
from daskslurm.protocol import hellos
from daskslurm.protocol.hellos import Answer, Hello, Load
from daskslurm.protocol.roles import ReportLoad
from daskslurm.rundir.records import ScaleRequest
from daskslurm.settings import groups as group_settings
from daskslurm.settings.options import Settings

_LOAD_TIMEOUT = 2.0
_LARGEST_SIZE = 10**9


def on_request(step: ClusterStep, connection: int, hello: Hello) -> None:
    state, refusal = step.state, ""
    match hello:
        case hellos.Down(reason=reason):
            endings.end(step, Status.OK, reason)
        case hellos.Hold(keep=keep):
            state.holders.holds[connection] = hello
            state.holders.kept |= keep
        case hellos.Release(process=process):
            state.holders.holds = {key: one for key, one in state.holders.holds.items() if one.process != process}
            state.holders.owner_left = True
            _end_if_unheld(step)
        case hellos.Scale(scaling=request) if state.ready and not (state.shutdown.decided or state.autoscale.closed):
            refusal = _scale(step, request)
        case hellos.ExpectJob() if state.stage is Stage.RUNNING and not (
            state.shutdown.decided or state.autoscale.closed
        ):
            admission.expect(step, hello)
        case hellos.Status() if state.stage is Stage.RUNNING:
            query_load(step, connection)
            return
    _answer(step, connection, Load(), refusal)


def hold_ended(step: ClusterStep, connection: int) -> None:
    holders = step.state.holders
    if (hold := holders.holds.pop(connection, None)) and hold.releases:
        holders.owner_left = True
    _end_if_unheld(step)


def _end_if_unheld(step: ClusterStep) -> None:
    holders = step.state.holders
    if holders.owner_left and not holders.holds and not holders.kept:
        endings.end(step, Status.OK, "its owner and its last user have closed it")


def _scale(step: ClusterStep, request: ScaleRequest) -> str:
    """Carry out the request, or return why it is refused."""
    try:
        _check(request)
        groups.set_target(step, request)
    except Exception as error:
        return str(error) if isinstance(error, DaskSlurmError) else text.exception(error)
    resizing.resize_all(step)
    return ""


def _check(request: ScaleRequest) -> None:
    """Raise before the state is changed, since every later tick would meet a bad value again."""
    size = request.size
    ends = [size.minimum] if size.maximum is None else [size.minimum, size.maximum]
    if not all(isinstance(end, int) and 0 <= end <= _LARGEST_SIZE for end in ends) or ends != sorted(ends):
        raise DaskSlurmError(f"its size is {size.minimum} to {size.maximum}", "use whole numbers, the least first")
    if size.idle_after is not None and not 0 <= size.idle_after < math.inf:
        raise DaskSlurmError(f"its idle time is {size.idle_after}", "use a number of seconds")
    settings = codec.load(Settings, request.settings)
    group_settings.nodes_in_a_job(settings)
    group_settings.resources("", settings)


def query_load(step: ClusterStep, connection: int | None) -> None:
    state = step.state
    state.last_query += 1
    state.load_queries[state.last_query] = LoadQuery(step.now + _LOAD_TIMEOUT, connection)
    step.tell_scheduler(ReportLoad(state.last_query))


def load_reported(step: ClusterStep, number: int, load: Load) -> None:
    if not (query := step.state.load_queries.pop(number, None)):
        return
    if query.connection is None:
        endings.end(step, Status.OK, "the command succeeded")
    else:
        _answer(step, query.connection, load)


def expire_load_queries(step: ClusterStep) -> None:
    """Stop waiting for a busy scheduler. If it had died, its agent would have said so by now."""
    for number, query in list(step.state.load_queries.items()):
        if step.now >= query.deadline:
            load_reported(step, number, Load())


def _answer(step: ClusterStep, connection: int, load: Load, refusal: str = "") -> None:
    state = step.state
    answer = Answer(
        load, state.restarts.total(), dict(state.left_out), stopping=state.shutdown.decided, refusal=refusal
    )
    with optional("describing the cluster", step.warn):
        warnings = tuple(state.autoscale.warnings)
        answer = replace(
            answer, jobs=status.live_jobs(state, step.now), groups=status.group_rows(state), warnings=warnings
        )
        if load.workers is not None:
            answer = replace(answer, usage=usage.figures(state, step.now))
    step.do(AnswerRequest(connection, answer))
