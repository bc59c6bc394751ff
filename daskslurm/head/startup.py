"""The stages from the first agent to a proven cluster. Each leads to the next once no node is awaited."""

from collections.abc import Callable
from dataclasses import replace

from daskslurm.errors import DaskSlurmError, Status
from daskslurm.head import cluster, command, endings, joined
from daskslurm.head.actions import ClusterStep, FindUnmanaged, JoinedStep, Publish, Send, Step, Store
from daskslurm.head.state import HeadState, JoinedState, Stage
from daskslurm.plan import bandwidth, build, checks, describe, devices, network, proof
from daskslurm.plan.model import Plan, Refusal
from daskslurm.plan.survey import Survey
from daskslurm.protocol.agent import AbandonPlan, Start, TryNetwork
from daskslurm.protocol.member import Welcome
from daskslurm.protocol.roles import Measure, StartWorkers, Verify
from daskslurm.rundir.records import Phase, Purpose

_MOST_LINES = 6


def advance(step: Step) -> None:
    state = step.state
    while state.stage in _NEXT and not state.awaited and not state.shutdown.decided:
        _NEXT[state.stage](step)


def _welcome(state: HeadState) -> Welcome | None:
    """Return what the cluster has told this job, if it is one that joins."""
    return state.welcome if isinstance(state, JoinedState) else None


def _connect_to_cluster(step: Step) -> None:
    state = step.state
    step.enter(Stage.CONNECTING, {state.head} if isinstance(state, JoinedState) and not state.welcome else set())


def _gather(step: Step) -> None:
    step.state.warnings += [*step.state.request.warnings, *command.warnings(step.state.request.command)]
    step.enter(Stage.GATHERING, {node.name for node in step.state.members() if not node.facts})


def _check(step: Step) -> None:
    state, facts = step.state, step.state.facts()
    reached, held = sum(node.grant.cpus or 0 for node in facts), state.request.job_cpus or 0
    if reached < held and not state.left_out:
        state.warnings.append(f"this step has {reached} of the job's {held} CPUs; {checks.WHOLE_NODE_SRUN}")
    unclaimed = tuple(node.name for node in facts if node.ungranted_gpus)
    if unclaimed and state.settings.device != "auto":
        step.enter(Stage.CHECKING, {state.head})
        step.do(FindUnmanaged(unclaimed))
    else:
        step.enter(Stage.CHECKING, set())


def claim_gpus(step: Step, unmanaged: frozenset[str]) -> None:
    for node in step.state.members():
        node.facts = node.facts and devices.claim(node.facts, unmanaged)


def _choose_network(step: Step) -> None:
    state, facts = step.state, step.state.facts()
    state.startup.network_refusals = []
    try:
        if welcome := _welcome(state):
            state.networks = network.towards_cluster(facts, welcome.networks, state.settings.interface)
        else:
            state.networks = network.candidates(facts, state.settings.interface, state.settings.local)
    except Refusal as refusal:
        _no_network(step, refusal)
        return
    if len(facts) == 1 and not _welcome(state):
        _plan(step)
    else:
        _try_network(step)


def _try_network(step: Step) -> None:
    for node in step.state.members():
        node.heard_on_network_at = None
    chosen, *others = step.state.networks
    cluster_address = chosen.scheduler.address if chosen.scheduler else ""
    step.ask_all(Stage.PROBING, TryNetwork(chosen.head.address, cluster_address, is_last=not others))


def _judge_network(step: Step) -> None:
    state = step.state
    peer, fix = state.head, "check that network on these nodes, or pass another --interface"
    if _welcome(state):
        peer, fix = "the cluster", network.COMMON_NETWORK
    errors = {
        node.name: DaskSlurmError(f"cannot reach {peer} over {state.networks[0]}: {node.network_problem}", fix)
        for node in state.members()
        if node.network_problem
    }
    if not errors:
        state.warnings += [f"using a slower network, as {refusal.cause}" for refusal in state.startup.network_refusals]
        _plan(step)
        return
    state.startup.network_refusals.append(Refusal(errors))
    del state.networks[0]
    if state.networks:
        _try_network(step)
    else:
        _no_network(step, state.startup.network_refusals[0])


def _no_network(step: Step, refusal: Refusal) -> None:
    step.state.networks = []
    if step.state.request.purpose is not Purpose.UP:
        store_survey(step, str(refusal))
    if step.state.request.purpose is Purpose.SURVEY:
        endings.end(step, Status.OK, "examined")
    else:
        _refuse(step, refusal)


def _refuse(step: Step, refusal: Refusal) -> None:
    """Fail these nodes. If the cluster goes on without them, the rest may have a better network."""
    endings.fail_nodes(step, refusal.by_node)
    step.enter(Stage.CHECKING, set())


def _plan(step: Step) -> None:
    state, settings, facts = step.state, step.state.settings, step.state.facts()
    step.enter(Stage.CHECKING, set())
    if state.request.purpose is not Purpose.UP:
        store_survey(step)
    if state.request.purpose is Purpose.SURVEY:
        endings.end(step, Status.OK, "examined")
        return
    try:
        state.plan = _make_plan(state)
    except Refusal as refusal:
        _refuse(step, refusal)
        return
    state.warnings += network.passed_over(facts, state.networks[0], settings.interface)
    if isinstance(state, JoinedState) and state.welcome and not settings.interface:
        state.network_warnings = tuple(network.left_out(facts, state.networks[0], state.welcome.host.name))
        state.warnings += state.network_warnings
    if settings.dry_run and state.request.purpose is Purpose.UP:
        state.shutdown.lines += [
            *describe.overview(state.plan, state.warnings, most=10**6),
            *describe.roles(state.plan, settings),
        ]
        endings.end(step, Status.OK, "dry run")
        return
    if state.request.purpose is Purpose.UP:
        first, *rest = describe.overview(state.plan, state.warnings, _MOST_LINES)
        step.say(f"job {state.request.job}: {first}", *rest)
    _start_scheduler(step)


def _make_plan(state: HeadState) -> Plan:
    facts, (chosen, *others) = state.facts(), state.networks
    if welcome := _welcome(state):
        return build.make_joining_plan(facts, chosen, state.settings, welcome.host)
    ends = [] if state.settings.has_workers else [one.head for one in others]
    return build.make_plan(facts, chosen, state.settings, state.startup.script.collections, ends)


def _start_scheduler(step: Step) -> None:
    state, plan, welcome = step.state, step.state.plan, _welcome(step.state)
    assert plan
    step.enter(Stage.STARTING_SCHEDULER, set() if welcome else {state.head})
    import_paths = (welcome or state.startup.script).import_paths
    for part in state.planned():
        node = state.nodes[part.name]
        node.spill, node.closed_workers = "", set()
        scheduler = plan.scheduler_role if part.name == state.head and not welcome else None
        start = Start(
            part,
            plan.shared,
            scheduler,
            plan.scheduler_alone,
            import_paths,
            state.token,
            state.startup.import_fingerprints,
        )
        step.do(Send(part.name, start))


def _start_workers(step: Step) -> None:
    state = step.state
    if (welcome := _welcome(state)) and (end := state.networks[0].scheduler):
        address = welcome.schedulers[end.address]
    else:
        assert isinstance(step, ClusterStep) and step.state.listening
        address = step.state.listening.fast_address
        cluster.start_command_early(step)
    step.ask_all(Stage.STARTING_WORKERS, StartWorkers(address))


def _prove(step: Step) -> None:
    state, planned = step.state, step.state.planned()
    state.startup.proving = tuple(node.name for node in planned)
    step.enter(Stage.PROVING, {state.head})
    outward = tuple(proof.outward(planned)) if _welcome(state) else ()
    step.tell_scheduler(Verify(tuple(proof.ring(planned)), outward=outward))


def _judge_proof(step: Step) -> None:
    state, planned = step.state, step.state.planned()
    welcome = _welcome(state)
    by_auto = welcome.by_auto if welcome else state.settings.mode == "auto"
    assert state.plan
    if state.startup.proving != tuple(node.name for node in planned):
        _prove(step)  # A node was lost or the job was suspended meanwhile, so a time-out proves nothing.
        return
    state.startup.proof = proof.judge(planned, state.startup.findings, state.plan.shared.mode, by_auto)
    proof.judge_outward(state.startup.proof, planned, state.startup.outward, state.plan.shared.mode, by_auto)
    faults = state.startup.proof.faults
    if not faults and isinstance(step, JoinedStep):
        joined.begin_serving(step)
    elif not faults:
        _publish(step)
    elif by_auto and not welcome and state.startup.proof.ucx_fault and not endings.can_spare(state, faults):
        # All nodes must abandon the plan first, or one would report the end of another's processes as a fault.
        step.ask_all(Stage.ABANDONING_PLAN, AbandonPlan())
    else:
        endings.fail_nodes(step, faults)


def _fall_back(step: Step) -> None:
    """Start again over TCP, since `auto` has chosen a UCX mode that failed its proof."""
    state, failed = step.state, step.state.plan
    assert failed
    try:
        plan = build.make_plan(
            state.facts(), state.networks[0], replace(state.settings, mode="tcp"), state.startup.script.collections
        )
    except Refusal as refusal:
        endings.fail_nodes(step, refusal.by_node)
        return
    state.plan = plan = replace(plan, reason=f"{failed.shared.mode} failed on {state.startup.proof.ucx_fault}")
    state.warnings.append(
        f"starting again in {describe.mode(plan)}; {next(iter(state.startup.proof.faults.values())).fix}"
    )
    if state.request.purpose is Purpose.UP:
        step.say(f"WARNING: {state.warnings[-1]}", *describe.shapes(plan, _MOST_LINES))
    _start_scheduler(step)


def _publish(step: Step) -> None:
    assert isinstance(step, ClusterStep)
    state = step.state
    if state.request.purpose is Purpose.BANDWIDTH:
        state.warnings += state.startup.proof.warnings
        state.startup.measured = tuple(bandwidth.to_measure(state.planned()))
        step.enter(Stage.MEASURING, {state.head})
        step.tell_scheduler(Measure(state.startup.measured))
        return
    state.ready = cluster.ready_record(step)
    step.enter(Stage.PUBLISHING, {state.head})
    step.do(Publish(state.ready, replace(state.progress(), phase=Phase.RUNNING)))


def _published(step: Step) -> None:
    assert isinstance(step, ClusterStep)
    cluster.begin_serving(step)


def _measured(step: Step) -> None:
    endings.end(step, Status.OK, "examined")


def store_survey(step: Step, network_problem: str = "") -> None:
    state = step.state
    measured = state.stage is Stage.MEASURING and not state.awaited
    survey = Survey(
        nodes=tuple(state.facts()),
        network=state.networks[0] if state.networks else None,
        network_problem=network_problem,
        warnings=tuple(dict.fromkeys(state.warnings)),
        transport=state.startup.proof.transport if measured else "",
        mode=state.plan.shared.mode if state.plan else "",
        findings=state.startup.findings,
        measured=state.startup.measured if measured else (),
    )
    step.do(Store(survey))


_NEXT: dict[Stage, Callable[[Step], None]] = {
    Stage.PREPARING: _connect_to_cluster,
    Stage.CONNECTING: _gather,
    Stage.GATHERING: _check,
    Stage.CHECKING: _choose_network,
    Stage.PROBING: _judge_network,
    Stage.STARTING_SCHEDULER: _start_workers,
    Stage.STARTING_WORKERS: _prove,
    Stage.PROVING: _judge_proof,
    Stage.ABANDONING_PLAN: _fall_back,
    Stage.MEASURING: _measured,
    Stage.PUBLISHING: _published,
}
