"""What the head makes of a node's trouble: a failure, or with --min-nodes a smaller cluster."""

import asyncio
import signal
from collections.abc import Callable, Iterable

from daskslurm import text
from daskslurm.errors import DaskSlurmError, Status
from daskslurm.link import BEATS
from daskslurm.rundir.paths import RunDirectory
from daskslurm.rundir.records import Failure
from daskslurm.settings.options import Settings
from daskslurm.supervise import logs, report
from daskslurm.supervise.meeting import Meeting
from daskslurm.supervise.verdict import Verdict

# An agent that has no link says what is wrong by its exit status.
NO_RUN_DIRECTORY = 72
_SHARED_HOME = "set DASKSLURM_HOME to a directory that all nodes see"
_OPEN_PORTS = "nodes must reach each other on any TCP port: check firewalls and routes"


def task_ended(how: str, joined: bool) -> DaskSlurmError:
    """From srun's words for how an agent ended."""
    if how.endswith(f"code {NO_RUN_DIRECTORY}"):
        return DaskSlurmError("this node does not see the run directory", _SHARED_HOME)
    if how.endswith(f"code {Status.NOT_READY}"):
        return DaskSlurmError("the agent cannot reach the head", _OPEN_PORTS, Status.NOT_READY)
    if "Out Of Memory" in how:
        return DaskSlurmError("the agent was killed as the node ran out of memory", report.MORE_MEMORY, Status.DIED)
    if joined or not how.startswith("Exited"):
        return DaskSlurmError(f"the agent died ({how})", "ask your administrators about this node", Status.DIED)
    fix = "see its error above; every node must see this Python environment, with daskslurm in it"
    return DaskSlurmError(f"the agent could not start ({how})", fix)


class Roster:
    def __init__(
        self,
        run: RunDirectory,
        settings: Settings,
        head: str,
        meeting: Meeting,
        verdict: Verdict,
        on_drop: Callable[[str], None],
    ) -> None:
        self.phase = report.JOINING
        self.dropped: dict[str, str] = {}
        self._run = run
        self._settings = settings
        self._head = head
        self._meeting = meeting
        self._verdict = verdict
        self._on_drop = on_drop
        self._silent: dict[str, str] = {}

    def can_spare(self, nodes: Iterable[str]) -> bool:
        gone = self._meeting.expected.intersection(nodes)
        least = self._settings.min_nodes
        return bool(least and self._head not in gone and len(self._meeting.expected) - len(gone) >= least)

    def blame(self, errors: dict[str, DaskSlurmError], consequence: bool = False, tail: Iterable[str] = ()) -> bool:
        """Returns whether the cluster goes on."""
        errors = {node: error for node, error in errors.items() if node in self._meeting.expected}
        if self._verdict.reached or not self.can_spare(errors):
            for node, error in errors.items():
                failure = Failure(node, self.phase, error.cause, error.fix, error.status, consequence, tail=tuple(tail))
                self._verdict.fail(failure)
            return not self._verdict.reached
        for node, error in errors.items():
            self.dropped[node] = error.cause
            self._meeting.drop(node, "the cluster goes on without this node")
            self._on_drop(node)
        for hosts, cause in text.fold({node: error.cause for node, error in errors.items()}):
            logs.say(f"warning: going on without {hosts}: {cause}")
        return True

    def lost(self, node: str, silent: bool, network: str) -> None:
        if not silent:
            self._report_loss(node, silent, network)
            return
        if not self._silent:
            asyncio.get_running_loop().call_later(self._settings.node_timeout / BEATS, self._weigh_silences)
        self._silent.setdefault(node, network)

    def _weigh_silences(self) -> None:
        silent, self._silent = self._silent, {}
        others = self._meeting.expected - {self._head}
        # If all fall silent, it is the head that is cut off. Their links time out up to two beats apart.
        if len(others) > 1 and all(node in silent or self._meeting.fading(node) for node in others):
            silent = {self._head: max(silent.values())}
        for node, network in silent.items():
            self._report_loss(node, True, network)

    def _report_loss(self, node: str, silent: bool, network: str) -> None:
        if silent:
            where = f" on {network}" if network else ""
            cause = f"the node died or is cut off: silent{where} for {text.duration(self._settings.node_timeout)}"
        else:
            cause = "the agent died, or its node did"
        fix = "ask your administrators about this node; --min-nodes with sbatch's --no-kill goes on without one"
        self.blame({node: DaskSlurmError(cause, fix, Status.DIED)}, tail=logs.tail(self._run.log(node)))

    def signalled(self, node: str, number: int) -> None:
        cause = f"the agent was sent {signal.Signals(number).name}, and the rest of the job was not"
        self.blame({node: DaskSlurmError(cause, "use scancel or `daskslurm down` to stop a job", Status.DIED)})

    def late(self, nodes: Iterable[str]) -> dict[str, DaskSlurmError]:
        """Why each of `nodes` has held up the start, as far as can be told from here."""
        within = f"within {text.duration(self._settings.start_timeout)}"
        slow = "see the log; on a slow file system, raise --start-timeout"
        have_logs = self._run.logs()

        def explain(node: str) -> tuple[str, str]:
            if node not in self._meeting.links:
                if node in have_logs:
                    return f"the agent started, but did not reach the head {within}", _OPEN_PORTS
                cause = f"no agent reported {within}: it never started, or does not see the run directory"
                return cause, f"check the node with `srun -w NODE hostname`, and {_SHARED_HOME}"
            if self.phase == report.JOINING:
                return (
                    f"the agent could not examine its node {within}",
                    "look for a hung mount or GPU driver there",
                )
            if self.phase == report.WORKERS:
                return f"workers did not reach the scheduler {within}", f"{slow}; {_OPEN_PORTS}"
            return f"not ready {within}", slow

        return {node: DaskSlurmError(*explain(node), Status.NOT_READY) for node in nodes}
