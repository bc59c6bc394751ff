"""The head's steps from the first agent to a proven cluster: facts, plan, act."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace

from daskslurm import codec, text
from daskslurm.errors import DaskSlurmError
from daskslurm.link import Message
from daskslurm.node.facts import NodeFacts
from daskslurm.plan import bandwidth, build, checks, devices, network, proof
from daskslurm.plan.bandwidth import Measurement
from daskslurm.plan.model import NodePlan, Plan, Refusal
from daskslurm.plan.network import Network
from daskslurm.rundir.records import Request
from daskslurm.runtime.spec import SCHEDULER, WORKERS
from daskslurm.settings.options import Settings
from daskslurm.slurm import gres
from daskslurm.supervise import report, script
from daskslurm.supervise.meeting import Meeting
from daskslurm.supervise.roster import Roster
from daskslurm.supervise.tasks import in_thread


class Abandoned(Exception):
    """The verdict already holds the reason."""


@dataclass(frozen=True)
class Survey:
    """What `doctor` reads."""

    nodes: tuple[NodeFacts, ...]
    network: Network | None = None
    network_problem: str = ""
    warnings: tuple[str, ...] = ()
    transport: str = ""
    mode: str = ""
    findings: tuple[proof.Finding, ...] = ()
    measured: tuple[Measurement, ...] = ()


class Startup:
    def __init__(
        self,
        request: Request,
        settings: Settings,
        head: str,
        meeting: Meeting,
        roster: Roster,
        moved: Callable[[], None],
    ) -> None:
        self.warnings: list[str] = []
        self.token = "" if settings.security == "none" else secrets.token_urlsafe(24)
        self.findings: list[proof.Finding] = []  # of the last proof
        self._request = request
        self._settings = settings
        self._head = head
        self._meeting = meeting
        self._roster = roster
        self._moved = moved
        self._facts: dict[str, NodeFacts] = {}
        self._network: Network
        self._began = asyncio.get_running_loop().time()

    @property
    def nodes(self) -> list[NodeFacts]:
        present = sorted(self._meeting.expected, key=lambda name: (name != self._head, name))
        return [self._facts[name] for name in present]

    def _enter(self, phase: str) -> None:
        self._roster.phase = phase
        self._moved()

    def _blame(self, errors: dict[str, DaskSlurmError]) -> None:
        if not self._roster.blame(errors):
            raise Abandoned

    async def _from_all(self, kind: str, spare_at: float = 1.0) -> dict[str, Message]:
        """With --min-nodes, stragglers are left at `spare_at` of the time-out, so the rest can still finish."""
        for share in (spare_at, 1.0):
            try:
                async with asyncio.timeout_at(self._began + share * self._settings.start_timeout):
                    return await self._meeting.from_all(kind)
            except TimeoutError:
                missing = self._meeting.missing(kind)
                if share == 1 or self._roster.can_spare(missing):
                    self._blame(self._roster.late(missing))
        return self._meeting.replies[kind]

    async def _from_head(self, kind: str) -> Message:
        try:
            async with asyncio.timeout_at(self._began + self._settings.start_timeout):
                return await self._meeting.from_one(self._head, kind)
        except TimeoutError:
            self._blame(self._roster.late([self._head]))
            raise Abandoned from None

    def tell_scheduler(self, kind: str, **fields: object) -> None:
        self._meeting.tell(self._head, "relay", to=SCHEDULER, message={"kind": kind, **fields})

    async def meet(self) -> None:
        replies = await self._from_all("facts", spare_at=0.5)
        self._facts = {name: codec.load(NodeFacts, reply["facts"]) for name, reply in replies.items()}
        self._enter(report.CHECKING)
        unclaimed = [node.name for node in self.nodes if node.ungranted_gpus]
        if unclaimed and self._settings.device != "auto":
            unmanaged = await in_thread(lambda: gres.without_gpus(unclaimed))
            self._facts = {name: devices.claim(node, unmanaged) for name, node in self._facts.items()}
        reached, held = sum(node.grant.cpus or 0 for node in self.nodes), self._request.job_cpus or 0
        if reached < held and not self._roster.dropped:
            self.warnings.append(f"this step has {reached} of the job's {held} CPUs; {checks.WHOLE_NODE_SRUN}")

    async def find_network(self) -> Network:
        """Raises `Refusal`."""
        try:
            candidates = network.candidates(self.nodes, self._settings.interface, self._settings.local)
        except Refusal:
            raise
        except DaskSlurmError as error:
            raise Refusal({self._head: error}) from None
        if len(self.nodes) == 1:
            return candidates[0]
        self._enter(report.NETWORK)
        refusals: list[Refusal] = []
        for candidate in candidates:
            self._meeting.replies["probed"].clear()
            self._meeting.tell_all("probe", address=candidate.head.address)
            replies = await self._from_all("probed", spare_at=0.6)
            fix = "check that network on these nodes, or pass another --interface"
            errors = {
                name: DaskSlurmError(f"cannot reach {self._head} over {candidate}: {reply['problem']}", fix)
                for name, reply in replies.items()
                if reply["problem"]
            }
            if not errors:
                self.warnings += [f"using a slower network, as {refusal.cause}" for refusal in refusals]
                return candidate
            refusals.append(Refusal(errors))
        raise refusals[0]

    async def make_plan(self, found: Network | None = None, collections: tuple[str, ...] = ()) -> Plan:
        while True:
            try:
                chosen, found = found or await self.find_network(), None
                self._enter(report.CHECKING)
                self.warnings += network.passed_over(self.nodes, chosen, self._settings.interface)
                self._network = chosen
                return build.make_plan(self.nodes, chosen, self._settings, collections)
            except Refusal as refusal:
                self._blame(refusal.by_node)

    async def fall_back(self, plan: Plan, why: str) -> Plan:
        """The plan for TCP, where `auto` has chosen a UCX mode that failed its proof."""
        # All nodes first, or one would report the end of another's processes as a fault.
        self._meeting.tell_all("disown")
        await self._from_all("disowned")
        for kind in ("listening", "started"):
            self._meeting.replies[kind].clear()
        over_tcp = build.make_plan(
            self.nodes, self._network, replace(self._settings, mode="tcp"), plan.shared.collections
        )
        return replace(over_tcp, reason=f"{plan.shared.mode} failed on {why}")

    async def start(self, plan: Plan) -> Message:
        """Returns where the scheduler listens."""
        self._enter(report.SCHEDULER)
        paths = script.import_paths(self._request.command, self._request.directory)
        common = {"shared": plan.shared, "scheduler_alone": plan.scheduler_alone, "token": self.token}
        for name, node in plan.nodes.items():
            scheduler = plan.scheduler_role if name == self._head else None
            self._meeting.tell(name, "plan", node=node, scheduler=scheduler, import_paths=paths, **common)
        listening = await self._from_head("listening")
        self._enter(report.WORKERS)
        self._meeting.tell_all("relay", to=WORKERS, message={"kind": "join", "address": listening["fast_address"]})
        await self._from_all("started", spare_at=0.9)
        return listening

    def members(self, plan: Plan) -> list[NodePlan]:
        return [node for name, node in plan.nodes.items() if name in self._meeting.expected]

    async def prove(self, plan: Plan) -> proof.Proof:
        """It has faults only where `auto` should fall back."""
        self._enter(report.PROVING)
        while True:
            members = self.members(plan)
            self._meeting.replies["verified"].clear()
            self.tell_scheduler("verify", probes=proof.ring(members))
            findings = [codec.load(proof.Finding, one) for one in (await self._from_head("verified"))["findings"]]
            if members != self.members(plan):
                continue  # a node was lost meanwhile, and its neighbour's finding means nothing
            self.findings, by_auto = findings, self._settings.mode == "auto"
            found = proof.judge(members, findings, plan.shared.mode, by_auto)
            if not found.faults or (by_auto and found.ucx_fault and not self._roster.can_spare(found.faults)):
                return found
            self._blame(found.faults)

    async def measure(self, plan: Plan) -> tuple[Measurement, ...]:
        links = bandwidth.to_measure(self.members(plan))
        self.tell_scheduler("measure", links=links)
        try:
            async with asyncio.timeout((len(links) + 1) * self._settings.node_timeout):
                measured = (await self._meeting.from_one(self._head, "measured"))["links"]
        except TimeoutError:
            raise DaskSlurmError(f"the scheduler did not measure {text.count(len(links), 'link')} in time") from None
        return tuple(codec.load(Measurement, one) for one in measured)
