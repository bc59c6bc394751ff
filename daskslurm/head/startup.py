"""From the first agent to a proven cluster: facts, plan, act. Each stage leads to the next once nobody is awaited."""

from collections.abc import Callable
from dataclasses import replace

from daskslurm.errors import DaskSlurmError, Status
from daskslurm.head import command, joined, running, verdict
from daskslurm.head.actions import FindUnmanaged, Publish, Send, Step, Store
from daskslurm.head.state import ClusterState, NodeState, Stage
from daskslurm.plan import bandwidth, build, checks, describe, devices, network, proof
from daskslurm.plan.model import Plan, Refusal
from daskslurm.plan.survey import Survey
from daskslurm.protocol.agent import Disown, Start, TryNetwork
from daskslurm.protocol.roles import Measure, StartWorkers, Verify
from daskslurm.rundir.records import Phase, Purpose, Ready

_MOST_LINES = 6


def advance(step: Step) -> None:
    state = step.state
    while state.stage in _NEXT and not state.awaited and not state.verdict.reached:
        _NEXT[state.stage](step)


def _call(step: Step) -> None:
    state = step.state
    step.enter(Stage.CALLING, {state.head} if state.request.joins and not state.welcome else set())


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
    state.network_refusals = []
    try:
        if state.welcome:
            state.networks = network.towards_cluster(facts, state.welcome.networks, state.settings.interface)
        else:
            state.networks = network.candidates(facts, state.settings.interface, state.settings.local)
    except Refusal as refusal:
        _no_network(step, refusal)
        return
    if len(facts) == 1 and not state.welcome:
        _plan(step)
    else:
        _try_network(step)


def _try_network(step: Step) -> None:
    for node in step.state.members():
        node.pulse_at = None
    chosen = step.state.networks[0]
    step.ask_all(Stage.PROBING, TryNetwork(chosen.head.address, chosen.scheduler.address if chosen.scheduler else ""))


def _judge_network(step: Step) -> None:
    state = step.state
    fix = "check that network on these nodes, or pass another --interface"
    fix, peer = (network.COMMON_NETWORK, "the cluster") if state.welcome else (fix, state.head)
    errors = {
        node.name: DaskSlurmError(f"cannot reach {peer} over {state.networks[0]}: {node.network_problem}", fix)
        for node in state.members()
        if node.network_problem
    }
    if not errors:
        state.warnings += [f"using a slower network, as {refusal.cause}" for refusal in state.network_refusals]
        _plan(step)
        return
    state.network_refusals.append(Refusal(errors))
    del state.networks[0]
    if state.networks:
        _try_network(step)
    else:
        _no_network(step, state.network_refusals[0])


def _no_network(step: Step, refusal: Refusal) -> None:
    step.state.networks = []
    if step.state.request.purpose is not Purpose.UP:
        store_survey(step, str(refusal))
    if step.state.request.purpose is Purpose.SURVEY:
        verdict.end(step, Status.OK, "examined")
    else:
        _refuse(step, refusal)


def _refuse(step: Step, refusal: Refusal) -> None:
    """If the cluster goes on without those nodes, the rest may have a better network."""
    verdict.blame(step, refusal.by_node)
    step.enter(Stage.CHECKING, set())


def _plan(step: Step) -> None:
    state, settings, facts = step.state, step.state.settings, step.state.facts()
    step.enter(Stage.CHECKING, set())
    if state.request.purpose is not Purpose.UP:
        store_survey(step)
    if state.request.purpose is Purpose.SURVEY:
        verdict.end(step, Status.OK, "examined")
        return
    try:
        state.plan = _make_plan(state)
    except Refusal as refusal:
        _refuse(step, refusal)
        return
    state.warnings += network.passed_over(facts, state.networks[0], settings.interface)
    if state.welcome and not settings.interface:
        state.cluster_warnings = tuple(network.left_out(facts, state.networks[0], state.welcome.host.name))
        state.warnings += state.cluster_warnings
    if settings.dry_run and state.request.purpose is Purpose.UP:
        state.lines += [
            *describe.overview(state.plan, state.warnings, most=10**6),
            *describe.roles(state.plan, settings),
        ]
        verdict.end(step, Status.OK, "dry run")
        return
    if state.request.purpose is Purpose.UP:
        first, *rest = describe.overview(state.plan, state.warnings, _MOST_LINES)
        step.say(f"job {state.request.job}: {first}", *rest)
    _start_scheduler(step)


def _make_plan(state: ClusterState) -> Plan:
    facts, (chosen, *others) = state.facts(), state.networks
    if state.welcome:
        return build.make_joining_plan(facts, chosen, state.settings, state.welcome.host)
    ends = [] if state.settings.has_workers else [one.head for one in others]
    return build.make_plan(facts, chosen, state.settings, state.script.collections, ends)


def _start_scheduler(step: Step) -> None:
    state, plan = step.state, step.state.plan
    assert plan
    step.enter(Stage.STARTING_SCHEDULER, set() if state.welcome else {state.head})
    import_paths = (state.welcome or state.script).import_paths
    for part in state.planned():
        node = state.nodes[part.name]
        node.state, node.spill, node.has_nannies = NodeState.STARTING, "", True
        scheduler = plan.scheduler_role if part.name == state.head and not state.welcome else None
        start = Start(part, plan.shared, scheduler, plan.scheduler_alone, import_paths, state.token, state.import_seals)
        step.do(Send(part.name, start))


def _start_workers(step: Step) -> None:
    state = step.state
    if state.welcome and (end := state.networks[0].scheduler):
        address = state.welcome.schedulers[end.address]
    else:
        assert state.listening
        address = state.listening.fast_address
    step.ask_all(Stage.STARTING_WORKERS, StartWorkers(address))


def _prove(step: Step) -> None:
    state, planned = step.state, step.state.planned()
    state.proving = tuple(node.name for node in planned)
    step.enter(Stage.PROVING, {state.head})
    step.tell_scheduler(
        Verify(tuple(proof.ring(planned)), outward=tuple(proof.outward(planned)) if state.welcome else ())
    )


def _judge_proof(step: Step) -> None:
    state, planned = step.state, step.state.planned()
    by_auto = state.welcome.by_auto if state.welcome else state.settings.mode == "auto"
    assert state.plan
    if state.proving != tuple(node.name for node in planned):
        _prove(step)  # a node was lost meanwhile, or the job was suspended, so a time-out proves nothing
        return
    state.proof = proof.judge(planned, state.findings, state.plan.shared.mode, by_auto)
    proof.judge_outward(state.proof, planned, state.outward, state.plan.shared.mode, by_auto)
    faults = state.proof.faults
    if not faults:
        _proven(step)
    elif by_auto and not state.welcome and state.proof.ucx_fault and not verdict.can_spare(state, faults):
        # All nodes first, or one would report the end of another's processes as a fault.
        step.ask_all(Stage.DISOWNING, Disown())
    else:
        verdict.blame(step, faults)


def _fall_back(step: Step) -> None:
    """`auto` has chosen a UCX mode that failed its proof."""
    state, failed = step.state, step.state.plan
    assert failed
    try:
        plan = build.make_plan(
            state.facts(), state.networks[0], replace(state.settings, mode="tcp"), state.script.collections
        )
    except Refusal as refusal:
        verdict.blame(step, refusal.by_node)
        return
    state.plan = plan = replace(plan, reason=f"{failed.shared.mode} failed on {state.proof.ucx_fault}")
    state.warnings.append(f"starting again in {describe.mode(plan)}; {next(iter(state.proof.faults.values())).fix}")
    if state.request.purpose is Purpose.UP:
        step.say(f"WARNING: {state.warnings[-1]}", *describe.shapes(plan, _MOST_LINES))
    _start_scheduler(step)


def _proven(step: Step) -> None:
    state, listening = step.state, step.state.listening
    for node in state.members():
        node.state = NodeState.PROVEN
    if state.welcome:
        joined.proven(step)
        return
    assert listening
    if state.request.purpose is Purpose.BANDWIDTH:
        state.warnings += state.proof.warnings
        state.measured = tuple(bandwidth.to_measure(state.planned()))
        step.enter(Stage.MEASURING, {state.head})
        step.tell_scheduler(Measure(state.measured))
        return
    state.ready = Ready(
        address=listening.address,
        scheduler_id=listening.id,
        scheduler_file=state.scheduler_file,
        head=state.head,
        dashboard_port=listening.dashboard_port,
        dashboard_path=listening.dashboard_path,
        dashboard_tls=listening.dashboard_tls,
        token=state.token,
        login=state.request.login,
        link_template=state.request.link_template,
        takes_token_in_path=True,
        transport=state.proof.transport,
        seconds=round(state.age + step.now, 2),
    )
    step.enter(Stage.PUBLISHING, {state.head})
    step.do(Publish(state.ready, replace(state.progress(), phase=Phase.RUNNING)))


def _measured(step: Step) -> None:
    verdict.end(step, Status.OK, "examined")


def store_survey(step: Step, network_problem: str = "") -> None:
    state = step.state
    measured = state.stage is Stage.MEASURING and not state.awaited
    survey = Survey(
        nodes=tuple(state.facts()),
        network=state.networks[0] if state.networks else None,
        network_problem=network_problem,
        warnings=tuple(dict.fromkeys(state.warnings)),
        transport=state.proof.transport if measured else "",
        mode=state.plan.shared.mode if state.plan else "",
        findings=state.findings,
        measured=state.measured if measured else (),
    )
    step.do(Store(survey))


_NEXT: dict[Stage, Callable[[Step], None]] = {
    Stage.PREPARING: _call,
    Stage.CALLING: _gather,
    Stage.GATHERING: _check,
    Stage.CHECKING: _choose_network,
    Stage.PROBING: _judge_network,
    Stage.STARTING_SCHEDULER: _start_workers,
    Stage.STARTING_WORKERS: _prove,
    Stage.PROVING: _judge_proof,
    Stage.DISOWNING: _fall_back,
    Stage.MEASURING: _measured,
    Stage.PUBLISHING: running.begin,
}
