"""Submitting, following and cancelling a cluster's further jobs.

The launcher does this if there is one, since the head may be in a container, or on a node with no sbatch.
"""

import asyncio
import functools
import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from daskslurm import codec, text
from daskslurm.errors import DaskSlurmError
from daskslurm.launcher import first_job
from daskslurm.process.background import in_thread, in_time
from daskslurm.protocol import submitter as messages
from daskslurm.protocol.submitter import FromSubmitter, ToSubmitter
from daskslurm.report import job_log, tails
from daskslurm.rundir import paths, store
from daskslurm.rundir.paths import JobDirectory, RunDirectory
from daskslurm.rundir.records import Outcome, Request
from daskslurm.settings import groups
from daskslurm.settings.options import Settings
from daskslurm.slurm import batch, clusters, commands, job, limits, queue, script, shape
from daskslurm.slurm.limits import RefusalKind

_CLOSE_TIMEOUT = 20.0
_FIXES = {
    RefusalKind.PERMANENT: 'correct the group\'s settings; if compute nodes may not submit jobs, use scheduler="here"',
    RefusalKind.LIMIT: "end some of your other jobs, or use another QOS",
    RefusalKind.OUTAGE: "wait, or use another partition",
}


class Submitter:
    def __init__(self, run: RunDirectory, request: Request, answer: Callable[[FromSubmitter], None]) -> None:
        self._run = run
        self._request = request
        self._answer = answer
        self._queued: set[str] = set()  # These have not connected, so only Slurm can end them.
        self._pythons: dict[str, str] = {}  # by group
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = False

    def on_message(self, message: ToSubmitter) -> None:
        match message:
            case messages.Submit() if not self._closed:
                self._start(lambda: self._submit(message), lambda error: _refusal(message, error))
            case messages.ViewQueue(jobs):
                self._start(lambda: self._view(jobs), lambda _: messages.QueueViewed())
            case messages.Cancel(jobs):
                self._start(lambda: self._cancel(jobs))
            case messages.Adopt(name):
                self._queued.add(name)
            case messages.Forget(name):
                self._queued.discard(name)

    async def close(self) -> None:
        """Cancel whatever has not joined, however the head has ended."""
        self._closed = True
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_CLOSE_TIMEOUT)
        if self._queued:
            await in_time(lambda: self._cancel(tuple(self._queued)), _CLOSE_TIMEOUT, None)

    def _start(
        self,
        call: Callable[[], FromSubmitter | None],
        otherwise: Callable[[Exception], FromSubmitter | None] = lambda _: None,
    ) -> None:
        """Make the call in a thread. The head waits for an answer, so it gets one whatever goes wrong."""

        async def work() -> None:
            try:
                answer = await in_thread(call)
            except Exception as error:
                answer = otherwise(error)
            if answer:
                self._answer(answer)

        self._tasks.add(task := asyncio.create_task(work()))
        task.add_done_callback(self._tasks.discard)

    def _submit(self, submit: messages.Submit) -> FromSubmitter:
        try:
            commands.require("sbatch")
        except DaskSlurmError:
            fix = 'run the scheduler on a login node with scheduler="here", or add jobs with `daskslurm up --join`'
            return messages.Refused(submit.number, "sbatch is not on PATH where the cluster runs", fix)
        settings, like_first = codec.load(Settings, submit.request.settings), submit.request.group is None
        environ = first_job.inherited_variables(not self._run.job.is_local, like_first)
        versions: list[dict[str, Any]] = [{}] if self._run.job.is_local else self._first_job
        if not like_first:
            unset = [name for name in groups.OF_THE_FIRST_JOB if not getattr(settings, name)]
            versions = [{name: value for name, value in versions[0].items() if name in unset}]
        refusals = []
        for version in versions:
            try:
                submitted = self._sbatch(submit, replace(settings, **version), environ)
            except commands.Rejected as refusal:
                if limits.kind_of_refusal(refusal.cause) is not RefusalKind.PERMANENT:
                    raise
                refusals.append(refusal)
                continue
            if refusals:
                changes = [
                    f"{name} {value or 'unset'}" for name, value in version.items() if value != versions[0][name]
                ]
                job_log.say(f"note: sbatch refused a job like the first, so further jobs have {', '.join(changes)}")
                versions.insert(0, versions.pop(len(refusals)))
            return submitted
        raise refusals[0]

    @functools.cached_property
    def _first_job(self) -> list[dict[str, Any]]:
        return first_job.options(self._run.job, self._request)

    def _sbatch(self, submit: messages.Submit, settings: Settings, environ: dict[str, str]) -> messages.Submitted:
        # A job that asks for no more time than the cluster has left starts sooner.
        if submit.most_seconds and settings.time and shape.minutes(settings.time) > submit.most_seconds / 60 + 1:
            settings = replace(settings, time=str(math.ceil(submit.most_seconds / 60) + 1))
        directory = str(self._run.path).replace("%", "%%")
        settings = replace(
            settings,
            nodes=str(submit.nodes),
            job_name=settings.job_name or f"daskslurm-{self._run.job.id}",
            output=settings.output or f"{directory}/{self._run.job_output('%j').name}",
            sbatch_arg=("--no-requeue", *settings.sbatch_arg),  # The cluster replaces the job if it is still needed.
        )
        name = batch.submit(self._script(submit, settings, environ), script.directives(settings), environ).job
        self._queued.add(name)
        return messages.Submitted(submit.number, name)

    def _script(self, submit: messages.Submit, settings: Settings, environ: dict[str, str]) -> str:
        record = replace(submit.request, group=submit.request.group or self._request.group)
        digest = hashlib.sha256(codec.dumps([record.group, record.settings]).encode()).hexdigest()[:12]
        if digest not in self._pythons:
            python = script.python(settings, environ)
            store.write_record(self._run.group_file(digest), record)
            self._pythons[digest] = python
        variables = {paths.SUBMISSION_VARIABLE: f"{submit.number}:{self._run.group_file(digest)}"}
        return script.write(settings, self._pythons[digest], [f"--join={self._run.job.id}"], variables)

    def _view(self, jobs: Iterable[str]) -> messages.QueueViewed:
        found, gone = {}, {}
        for cluster, names in _by_cluster(jobs).items():
            entries = queue.mine(cluster, once=True)
            for job_id, name in names.items():
                if (entry := entries.get(job_id)) and entry.live:
                    found[name] = entry
                else:
                    gone[name] = self._why_gone(job_id, cluster)
        return messages.QueueViewed(found, gone)

    def _why_gone(self, job_id: str, cluster: str) -> str:
        run = JobDirectory.of(cluster or clusters.local(), job_id).latest_run()
        if run and (outcome := run.read(Outcome)):
            return outcome.reason
        if last := tails.of_file(output := self._run.job_output(job_id)):
            return f"{last[-1].removeprefix('daskslurm: ')} (see {text.path(output)})"
        return "it left the queue with no output: it was cancelled, or its script failed"

    def _cancel(self, jobs: Iterable[str]) -> None:
        for cluster, names in _by_cluster(jobs).items():
            try:
                with suppress(commands.Rejected):  # It has ended by itself.
                    job.cancel_all(cluster, list(names))
                self._queued -= set(names.values())
            except DaskSlurmError as error:
                job_log.say(f"warning: job {', '.join(names)} is not cancelled, and exits as it starts: {error.cause}")


def _refusal(submit: messages.Submit, error: Exception) -> messages.Refused:
    if isinstance(error, commands.Rejected):
        cause = "; ".join(line.removeprefix("sbatch: ").removeprefix("error: ") for line in error.cause.split("\n"))
        kind = limits.kind_of_refusal(cause)
        return messages.Refused(submit.number, f"sbatch refused it: {cause}", _FIXES[kind], kind)
    if isinstance(error, DaskSlurmError):
        kind = RefusalKind.OUTAGE if isinstance(error, commands.NoAnswer) else RefusalKind.PERMANENT
        return messages.Refused(submit.number, error.cause, error.fix, kind)
    fix = "check the temporary directory and the process limit where the cluster runs"
    return messages.Refused(submit.number, f"sbatch could not be run: {type(error).__name__}: {error}", fix)


def _by_cluster(jobs: Iterable[str]) -> dict[str, dict[str, str]]:
    """Return the names that sbatch gave, by Slurm cluster and then by id."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for name in jobs:
        job_id, _, cluster = name.partition(";")
        found[cluster][job_id] = name
    return found
