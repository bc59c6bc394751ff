"""An agent sends its fork server one `Spec`, which says what to start."""

from dataclasses import dataclass
from typing import Any

from daskslurm.plan.model import NodePlan, SharedPlan

SCHEDULER, WORKERS = "scheduler", "workers"


@dataclass(frozen=True)
class RoleSpec:
    descriptor: int  # This is the role's link to the agent.
    environ: dict[str, str]
    options: dict[str, Any]


@dataclass(frozen=True)
class Spec:
    shared: SharedPlan
    node: NodePlan
    children: dict[str, RoleSpec]
    spill: str
    import_paths: tuple[str, ...]
    token: str
    node_timeout: float  # seconds
    import_fingerprints: dict[str, str]
