"""Facts and settings in, a plan out."""

from collections.abc import Mapping, Sequence

from daskslurm import text
from daskslurm.node.facts import NodeFacts
from daskslurm.plan import checks, devices, modes, sizing, threads
from daskslurm.plan.model import NodePlan, Plan, Role, Shared, WorkerShape, for_each
from daskslurm.plan.network import Network, published
from daskslurm.settings.options import CLIENT_PRELOAD_KEYS, Settings

_NO_SPILLING = Role(config={"distributed.worker.memory.target": False, "distributed.worker.memory.spill": False})
# Dask takes source as a preload. Under security none the command may run in a Python that has Dask alone.
_PATIENT_UCX = "try: from daskslurm.runtime.comm_ucx import dask_setup\nexcept ImportError: pass"


def make_plan(
    nodes: Sequence[NodeFacts], network: Network, settings: Settings, collections: tuple[str, ...] = ()
) -> Plan:
    """`nodes` has the head first. Raises `Refusal`."""
    head = nodes[0]
    for_each(nodes, lambda node: checks.check_node(node, nodes, settings))
    mode, reason = modes.choose(nodes, settings)
    shapes = for_each(nodes, lambda node: sizing.shape_workers(node, settings, node is head, mode.ucx))
    outward = for_each([head], lambda _: published(head, network, settings.local, settings.public_interface))[head.name]
    everyone = Role(settings.env, settings.set)
    for_workers = Role(settings.worker_env, settings.worker_set, settings.worker_option)
    for_scheduler = Role(settings.scheduler_env, settings.scheduler_set, settings.scheduler_option)

    def role(node: NodeFacts, ours: Role, users: Role, pool: int = 0) -> Role:
        wiring = mode.network(node, network.members[node.name].name)
        layers = devices.for_everyone(node), wiring, mode.role(node, settings, pool), ours, everyone, users
        return mode.with_libraries(node, _layer(*layers))

    def plan_node(node: NodeFacts) -> NodePlan:
        member = network.members[node.name]
        base = _process_env(node, head, shapes[node.name])
        if checks.cannot_spill(node, settings):
            base = _layer(base, _NO_SPILLING)
        return NodePlan(
            name=node.name,
            address=member.address,
            interfaces=(member.name, outward.name) if node is head and outward.name != member.name else (member.name,),
            spill_parent=node.disk.path,
            ucx_libraries=node.ucx.libraries if mode.ucx else "",
            workers=shapes[node.name],
            worker_role=role(node, _layer(base, devices.for_workers(node, settings)), for_workers),
        )

    scheduler = _layer(_process_env(head, head, shapes[head.name]), devices.for_scheduler(head))
    command = role(head, Role({"PYTHONUNBUFFERED": "1"}), Role())
    if mode.ucx and settings.security == "none":
        command = _with_client_preload(command, _PATIENT_UCX)
    suffix = "+daskslurm" if settings.security == "auth" else ""
    protocol = "tls" if settings.security == "tls" else f"tcp{suffix}"
    return Plan(
        shared=Shared(
            mode=mode.name,
            protocol=protocol,
            worker_protocol=f"ucx{suffix}" if mode.ucx else protocol,
            published_address=outward.address,
            preload=settings.preload,
            collections=collections,
            fork=settings.start_method == "forkserver",
        ),
        reason=reason,
        network=str(network),
        nodes=for_each(nodes, plan_node),
        scheduler_role=role(head, scheduler, for_scheduler, sizing.scheduler_pool(head, settings, mode.ucx)),
        command_role=command,
        scheduler_alone=any(users.env or users.config for users in (for_workers, for_scheduler)),
        warnings=_warnings(nodes, shapes, mode, settings),
    )


def _process_env(node: NodeFacts, head: NodeFacts, workers: Sequence[WorkerShape]) -> Role:
    """What Dask's nanny would set, had the libraries not been loaded before the fork."""
    env = threads.caps(node, workers)
    # An idle OpenBLAS thread spins for 2**28 cycles, a tenth of a second, from the import on. This is the exponent.
    env["OPENBLAS_THREAD_TIMEOUT"] = "20"
    # Workers must hash text alike, or shuffles lose rows.
    seed = head.variables.get("PYTHONHASHSEED", "")
    return Role(env | {"MALLOC_TRIM_THRESHOLD_": "65536", "PYTHONHASHSEED": seed if seed.isdigit() else "6640"})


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
    if arguments and not isinstance(arguments[0], str):  # a list for each module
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
