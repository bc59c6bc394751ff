"""A cluster's dealings with Slurm about its further jobs.

The launcher has them if there is one, since the head may be in a container, or on a node with no sbatch.
"""

import asyncio
import functools
import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from daskslurm import codec, text
from daskslurm.batch import script
from daskslurm.errors import DaskSlurmError
from daskslurm.process.background import in_thread, in_time
from daskslurm.protocol import submitter as messages
from daskslurm.protocol.submitter import FromSubmitter, ToSubmitter
from daskslurm.report import job_log, tails
from daskslurm.rundir import paths, store
from daskslurm.rundir.paths import JobDirectory, RunDirectory
from daskslurm.rundir.records import GroupSettings, Outcome, Request, Submission
from daskslurm.settings import groups, sbatch_forms
from daskslurm.settings.options import OPTIONS, Settings
from daskslurm.slurm import batch, clusters, commands, job, limits, queue, shape

_CLOSE_DEADLINE = 20.0
# sbatch's options that say how large the first job is, or that are about that job alone.
_NOT_FOR_FURTHER_JOBS = re.compile(
    r"-[NnwFGdbaoeWHJtpc]|--(nodes|ntasks[\w-]*|nodelist|nodefile|gpus[\w-]*|gres|cpus-per-\w+|mem[\w-]*|partition"
    r"|time|time-min|dependency|begin|deadline|hold|array|output|error|wait|mail-type|requeue|job-name)(=|$)"
)
_MEMORY = ("mem", "mem_per_cpu", "mem_per_gpu")


class Submitter:
    def __init__(self, run: RunDirectory, request: Request, answer: Callable[[FromSubmitter], None]) -> None:
        self._run = run
        self._request = request
        self._answer = answer
        self._unlinked: set[str] = set()  # only Slurm can end these
        self._pythons: dict[str, str] = {}  # by group
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = False

    def hear(self, message: ToSubmitter) -> None:
        match message:
            case messages.Submit() if not self._closed:
                self._start(lambda: self._submit(message), lambda error: _refusal(message, error))
            case messages.ViewQueue(jobs):
                self._start(lambda: self._view(jobs), lambda _: messages.QueueViewed())
            case messages.Cancel(jobs):
                self._start(lambda: self._cancel(jobs))
            case messages.Forget(name):
                self._unlinked.discard(name)

    async def close(self) -> None:
        """Cancel whatever has not joined, however the head has ended."""
        self._closed = True
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_CLOSE_DEADLINE)
        if self._unlinked:
            await in_time(lambda: self._cancel(tuple(self._unlinked)), _CLOSE_DEADLINE, None)

    def _start(
        self,
        call: Callable[[], FromSubmitter | None],
        otherwise: Callable[[Exception], FromSubmitter | None] = lambda _: None,
    ) -> None:
        """The head waits for an answer, so there is one whatever goes wrong."""

        async def work() -> None:
            try:
                answer = await in_thread(call)
            except Exception as error:
                answer = otherwise(error)
            if answer:
                self._answer(answer)

        self._tasks.add(task := asyncio.create_task(work()))
        task.add_done_callback(self._tasks.discard)

    def _submit(self, order: messages.Submit) -> FromSubmitter:
        try:
            commands.require("sbatch")
        except DaskSlurmError:
            fix = 'run the scheduler on a login node with scheduler="here", or add jobs with `daskslurm up --join`'
            return messages.Refused(order.number, "sbatch is not on PATH where the cluster runs", fix)
        settings = self._settings(order)
        name = batch.submit(self._script(order, settings), script.directives(settings)).job
        self._unlinked.add(name)
        return messages.Submitted(order.number, name)

    def _settings(self, order: messages.Submit) -> Settings:
        settings = codec.load(Settings, order.settings)
        if not self._run.job.is_local:
            first = self._first_job
            own = [name for name in groups.OF_THE_FIRST_JOB if not getattr(settings, name)]
            settings = replace(settings, **(first if order.like_first else {name: first[name] for name in own}))
        # A job that asks for no more time than the cluster has left starts sooner.
        if order.most_seconds and settings.time and shape.minutes(settings.time) > order.most_seconds / 60 + 1:
            settings = replace(settings, time=str(math.ceil(order.most_seconds / 60) + 1))
        directory = str(self._run.path).replace("%", "%%")
        return replace(
            settings,
            nodes=str(order.nodes),
            job_name=settings.job_name or f"daskslurm-{self._run.job.id}",
            output=settings.output or f"{directory}/{self._run.job_output('%j').name}",
            sbatch_arg=("--no-requeue", *settings.sbatch_arg),  # the cluster replaces it, if that is wanted
        )

    @functools.cached_property
    def _first_job(self) -> dict[str, Any]:
        """Its options of `submit`. It may have been started by sbatch or salloc, so Slurm says what they were."""
        held = job.running(self._run.job.full_id)
        own = ("nodes", "output", "error", "job_name")
        found = {name: getattr(Settings, name) for name, one in OPTIONS.items() if one.verb == "submit"}
        found = {name: value for name, value in found.items() if name not in own}
        node = next(iter(held.components[0]), "")
        found |= shape.of(held, node) | {"clusters": held.cluster if clusters.options(held.cluster) else None}
        if cpus := self._request.node_cpus.get(node):
            found |= {"hint": "nomultithread", "cpus_per_task": found["cpus_per_task"] and str(cpus)}
        if (record := self._run.job.read(Submission)) and record.settings:
            submitted = codec.load(Settings, record.settings)
            others = sbatch_forms.joined(submitted.sbatch_arg)
            found |= {"setup": submitted.setup, "exclude": submitted.exclude, "signal": submitted.signal}
            found["sbatch_arg"] = tuple(word for word in others if not _NOT_FOR_FURTHER_JOBS.match(word))
            if not any(word.startswith("--mem") for word in others):  # some sites refuse their own default
                found |= {name: getattr(submitted, name) for name in _MEMORY}
        return found

    def _script(self, order: messages.Submit, settings: Settings) -> str:
        record = GroupSettings(order.group, order.settings)
        digest = hashlib.sha256(codec.dumps(record).encode()).hexdigest()[:12]
        if digest not in self._pythons:
            python = script.python(settings)
            store.write_record(self._run.group_file(digest), record)
            self._pythons[digest] = python
        variables = {paths.ORDER_VARIABLE: f"{order.number}:{self._run.group_file(digest)}"}
        return script.write(settings, self._pythons[digest], [f"--join={self._run.job.id}"], variables)

    def _view(self, jobs: Iterable[str]) -> messages.QueueViewed:
        found, gone = {}, {}
        for cluster, names in _by_cluster(jobs).items():
            entries = queue.mine(cluster, once=True)
            for job_id, name in names.items():
                if (entry := entries.get(job_id)) and entry.live:
                    found[name] = messages.Waiting(entry.state != "RUNNING", entry.reason)
                else:
                    gone[name] = self._why_gone(job_id, cluster)
        return messages.QueueViewed(found, gone)

    def _why_gone(self, job_id: str, cluster: str) -> str:
        run = JobDirectory.of(cluster or clusters.local(), job_id).latest_run()
        if run and (outcome := run.read(Outcome)):
            return outcome.reason
        if last := tails.of_file(output := self._run.job_output(job_id)):
            return f"{last[-1].removeprefix('daskslurm: ')} (see {text.path(output)})"
        return "it left the queue without a word: it was cancelled, or its script failed"

    def _cancel(self, jobs: Iterable[str]) -> None:
        for cluster, names in _by_cluster(jobs).items():
            try:
                with suppress(commands.Rejected):  # it has ended by itself
                    job.cancel_all(cluster, list(names))
                self._unlinked -= set(names.values())
            except DaskSlurmError as error:
                job_log.say(f"warning: job {', '.join(names)} is not cancelled, and exits as it starts: {error.cause}")


def _refusal(order: messages.Submit, error: Exception) -> messages.Refused:
    if isinstance(error, commands.Rejected):
        cause = "; ".join(line.removeprefix("sbatch: ").removeprefix("error: ") for line in error.cause.split("\n"))
        fix = 'correct the group\'s settings; if compute nodes may not submit jobs, use scheduler="here"'
        if passes := limits.refusal_passes(cause):
            fix = "end some of your other jobs, or use another QOS"
        return messages.Refused(order.number, f"sbatch refused it: {cause}", fix, passes)
    if isinstance(error, DaskSlurmError):
        return messages.Refused(order.number, error.cause, error.fix, isinstance(error, commands.NoAnswer))
    fix = "check the temporary directory and the process limit where the cluster runs"
    return messages.Refused(order.number, f"sbatch could not be run: {type(error).__name__}: {error}", fix)


def _by_cluster(jobs: Iterable[str]) -> dict[str, dict[str, str]]:
    """Cluster -> id -> the name that sbatch gave."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for name in jobs:
        job_id, _, cluster = name.partition(";")
        found[cluster][job_id] = name
    return found
