"""Make a plan from the nodes' facts and the settings."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from daskslurm import text
from daskslurm.node.facts import NodeFacts
from daskslurm.node.interfaces import Interface
from daskslurm.plan import allocator, checks, devices, modes, sizing, threads
from daskslurm.plan.model import ClusterInfo, NodePlan, Plan, Role, SharedPlan, WorkerShape, for_each
from daskslurm.plan.network import Network, published
from daskslurm.settings.options import CLIENT_PRELOAD_KEYS, Settings

_NO_SPILLING = Role(config={"distributed.worker.memory.target": False, "distributed.worker.memory.spill": False})
# Dask takes source as a preload. Under security none the command may run in a Python that has Dask alone.
_UCX_PRELOAD = "try: from daskslurm.comm.ucx import dask_setup\nexcept ImportError: pass"


def make_plan(
    nodes: Sequence[NodeFacts],
    network: Network,
    settings: Settings,
    collections: tuple[str, ...] = (),
    others: Sequence[Interface] = (),
) -> Plan:
    """Plan a cluster's first job, or raise `Refusal`.

    `nodes` has the head first. `others` are its interfaces on networks that later jobs may prefer.
    """
    head = nodes[0]
    for_each(nodes, lambda node: checks.check_node(node, nodes, settings, head))
    mode, reason = modes.choose(nodes, settings)
    shapes = for_each(nodes, lambda node: sizing.shape_workers(node, settings, node is head, mode.ucx))
    outward = for_each([head], lambda _: published(head, network, settings.local, settings.public_interface))[head.name]
    for_scheduler = Role(settings.scheduler_env, settings.scheduler_set, settings.scheduler_option)

    def role(ours: Role, users: Role, pool: int = 0) -> Role:
        names = dict.fromkeys(one.name.partition(":")[0] for one in (network.head, *others))
        return _role(head, ",".join(names), mode, settings, ours, users, pool)

    planned = for_each(
        nodes, lambda node: _plan_node(node, shapes[node.name], network, mode, settings, hash_seed(head))
    )
    planned[head.name] = replace(
        planned[head.name],
        interfaces=tuple(dict.fromkeys([network.head.name, outward.name])),
        other_addresses=tuple(one.address for one in others),
    )
    scheduler = _layer(_process_env(head, hash_seed(head), shapes[head.name], settings), devices.for_scheduler(head))
    command = role(Role({"PYTHONUNBUFFERED": "1"}), Role())
    if mode.ucx and settings.security == "none":
        command = _with_client_preload(command, _UCX_PRELOAD)
    suffix = "+daskslurm" if settings.security == "auth" else ""
    protocol = "tls" if settings.security == "tls" else f"tcp{suffix}"
    return Plan(
        shared=SharedPlan(
            mode=mode.name,
            protocol=protocol,
            worker_protocol=f"ucx{suffix}" if mode.ucx else protocol,
            published_address=outward.address,
            preload=settings.preload,
            collections=collections,
            fork=settings.start_method == "forkserver",
            tuning=settings.tuning == "on",
        ),
        reason=reason,
        network=str(network),
        nodes=planned,
        scheduler_role=role(scheduler, for_scheduler, sizing.scheduler_pool(head, settings, mode.ucx)),
        command_role=command,
        scheduler_alone=any(users.env or users.config for users in (_for_workers(settings), for_scheduler)),
        warnings=_warnings(nodes, shapes, mode, settings),
    )


def make_joining_plan(nodes: Sequence[NodeFacts], network: Network, settings: Settings, cluster: ClusterInfo) -> Plan:
    """Plan a job that adds its nodes to a cluster, in that cluster's mode, or raise `Refusal`."""
    mode = modes.MODES[cluster.shared.mode]
    for_each(nodes, lambda node: checks.check_node(node, nodes, settings, cluster))
    mode.check_joining(nodes, settings)

    def shape(node: NodeFacts) -> tuple[WorkerShape, ...]:
        workers = sizing.shape_workers(node, settings, is_head=False, ucx=mode.ucx)
        name = f"{node.name}@{cluster.shared.job}"  # Two jobs may share a host.
        if settings.worker_name and len(nodes) == 1:
            name = settings.worker_name
            if len(workers) == 1:
                return (replace(workers[0], name=name),)
        return tuple(replace(one, name=f"{name}-{index}") for index, one in enumerate(workers))

    shapes = for_each(nodes, shape)
    fork = settings.start_method == "forkserver"
    return Plan(
        shared=replace(cluster.shared, preload=settings.preload, fork=fork, tuning=settings.tuning == "on"),
        reason="",
        network=str(network),
        nodes=for_each(
            nodes, lambda node: _plan_node(node, shapes[node.name], network, mode, settings, cluster.hash_seed)
        ),
        scheduler_role=Role(),
        command_role=Role(),
        scheduler_alone=False,
        warnings=_warnings(nodes, shapes, mode, settings),
    )


def hash_seed(head: NodeFacts) -> str:
    """Workers must hash text alike, or shuffles lose rows."""
    seed = head.variables.get("PYTHONHASHSEED", "")
    return seed if seed.isdigit() else "6640"


def _for_workers(settings: Settings) -> Role:
    return Role(settings.worker_env, settings.worker_set, settings.worker_option)


def _role(
    node: NodeFacts, interface: str, mode: modes.Mode, settings: Settings, ours: Role, users: Role, pool: int = 0
) -> Role:
    wiring = devices.for_everyone(node), mode.network(node, interface), mode.role(node, settings, pool)
    return mode.with_libraries(node, _layer(*wiring, ours, Role(settings.env, settings.set), users))


def _plan_node(
    node: NodeFacts, workers: tuple[WorkerShape, ...], network: Network, mode: modes.Mode, settings: Settings, seed: str
) -> NodePlan:
    member = network.members[node.name]
    ours = _process_env(node, seed, workers, settings)
    if checks.cannot_spill(node, settings):
        ours = _layer(ours, _NO_SPILLING)
    ours = _layer(ours, devices.for_workers(node, settings))
    return NodePlan(
        name=node.name,
        address=member.address,
        interfaces=(member.name,),
        spill_parent=node.disk.path,
        ucx_libraries=node.ucx.libraries if mode.ucx else "",
        workers=workers,
        worker_role=_role(node, member.name, mode, settings, ours, _for_workers(settings)),
        memory=node.memory,
        granted_gpus=node.granted_gpus,
        keeps_memory=allocator.keeps_memory(node, settings),
        has_one_arena=allocator.has_one_arena(node, workers, settings),
        notes=(*threads.notes(node, settings), *mode.notes(node, settings)),
    )


def _process_env(node: NodeFacts, seed: str, workers: Sequence[WorkerShape], settings: Settings) -> Role:
    """Return the variables that Dask's nanny would set too late, since libraries are loaded before the fork."""
    env = threads.caps(node, workers, settings)
    # An idle OpenBLAS thread spins for 2**28 cycles, a tenth of a second, from the import on. This is the exponent.
    env["OPENBLAS_THREAD_TIMEOUT"] = "20"
    return Role(env | allocator.environment(node, workers, settings) | {"PYTHONHASHSEED": seed})


def _layer(*weakest_first: Role) -> Role:
    return Role(
        env={name: value for role in weakest_first for name, value in role.env.items()},
        config={key: value for role in weakest_first for key, value in role.config.items()},
        options={key: value for role in weakest_first for key, value in role.options.items()},
    )


def _with_client_preload(role: Role, module: str) -> Role:
    modules_key, arguments_key = CLIENT_PRELOAD_KEYS
    modules, arguments = role.config.get(modules_key) or [], role.config.get(arguments_key)
    config = {modules_key: [*([modules] if isinstance(modules, str) else modules), module]}
    if arguments and not isinstance(arguments[0], str):  # There is a list for each module.
        config[arguments_key] = [*arguments, []]
    return _layer(role, Role(config=config))


def _warnings(
    nodes: Sequence[NodeFacts], shapes: Mapping[str, Sequence[WorkerShape]], mode: modes.Mode, settings: Settings
) -> tuple[str, ...]:
    found = [(node.name, warning) for node in nodes for warning in checks.warnings(node, mode, settings)]
    found += [(node.name, line) for node in nodes for line in threads.warnings(node, shapes[node.name], settings)]
    lines = [f"{hosts}: {warning}" for hosts, warning in text.fold(found)]
    if settings.security == "none":
        lines.insert(0, "security is none: any account that reaches these nodes can run code as you")
    return tuple(lines)
