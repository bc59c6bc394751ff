"""A cluster in a batch job of its own, driven from Python."""

import html
import os
import sys
import weakref
from collections.abc import Generator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

from daskslurm import text
from daskslurm.errors import DaskSlurmError, UsageError
from daskslurm.jobs import lookup, submission, waiting
from daskslurm.rundir.records import Outcome, Progress
from daskslurm.settings import kinds, other_names
from daskslurm.settings.resolve import resolve
from daskslurm.slurm import commands
from daskslurm.slurm import job as slurm_job

if TYPE_CHECKING:
    from distributed import Client
    from distributed.core import Status
    from distributed.utils import Logs

# If the kernel dies, nothing else would free the nodes before the time limit.
_IDLE_TIMEOUT = "30m"
_RELEASE_DEADLINE = 30.0


class _Done:
    """Dask's client awaits its cluster, and what `close` returns."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()


class Cluster(_Done):
    """Submit a job, and wait until its cluster is ready.

    Keywords are the options of `daskslurm submit`, with underscores, or dask-jobqueue's names for them.
    `queue_timeout` bounds the whole wait. Unless `idle_timeout` is set, the job ends after 30 minutes without a task.
    """

    job_id: str
    scheduler_address: str
    scheduler_file: str
    dashboard_link: str

    def __init__(self, *, queue_timeout: float | str = "24h", **options: Any) -> None:
        try:
            patience = kinds.TIMEOUT.parse(queue_timeout)
        except ValueError as error:
            raise UsageError(f"bad value {queue_timeout!r} for queue_timeout", str(error)) from None
        given = _set_in_this_process() | other_names.from_jobqueue(options)
        settings = resolve(given, origin="Cluster()")
        if settings.dry_run:
            raise UsageError("a Cluster cannot be a dry run", "use `daskslurm submit --dry-run`")
        if settings.idle_timeout is None and "idle_timeout" not in given:
            given["idle_timeout"] = _IDLE_TIMEOUT
        submitted = submission.submit(given, settings, ())
        self.job_id, name = submitted.job.id, submitted.job.full_id
        try:
            now, ready = waiting.until_ready(submitted, patience)
        except commands.NoAnswer as error:
            raise waiting.give_up_on(submitted.job, error) from None
        except BaseException as error:
            # A job that has failed is ending by itself, and should be recorded as failed.
            if not isinstance(error, DaskSlurmError) or lookup.find(name).live:
                slurm_job.cancel(name)
            raise
        assert now.run is not None
        self._run = now.run
        self._transport = ready.transport
        self.scheduler_address, self.scheduler_file = ready.address, ready.scheduler_file
        self.dashboard_link = ready.dashboard_link()
        self._clients: weakref.WeakSet[Client] = weakref.WeakSet()
        self._release = weakref.finalize(self, _release, name, os.getpid())

    @property
    def status(self) -> "Status":
        """As Dask's own cluster managers give it; `Client` reads this."""
        from distributed.core import Status

        return Status.running if self._release.alive and not self._run.read(Outcome) else Status.closed

    def get_client(self) -> "Client":
        """A client of this cluster: one that it has made before and that is still open, or a new one."""
        from distributed import Client

        client = next((one for one in self._clients if one.status == "running"), None) or Client(self)
        self._clients.add(client)
        return client

    def get_logs(self) -> "Logs":
        """Each node's log, by its name. Works after the job has ended too."""
        from distributed.utils import Log, Logs

        return Logs({node: Log(path.read_text(errors="replace")) for node, path in self._run.logs().items()})

    def close(self) -> _Done:
        """Stop the cluster, and release its nodes."""
        for client in list(self._clients):
            if not client.asynchronous:  # true on the client's own thread, as in client.shutdown()
                client.close()
        self._release()
        return _Done()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _facts(self) -> dict[str, str]:
        progress = self._run.read(Progress) or Progress("")
        size = f"{text.count(progress.workers, 'worker')} on {text.count(progress.nodes, 'node')}"
        return {
            "job": self.job_id,
            "size": size if self._release.alive else "closed",
            "transport": self._transport,
        }

    def __repr__(self) -> str:
        return f"<daskslurm.Cluster: job {', '.join(self._facts().values())}>"

    def _repr_html_(self) -> str:
        cells = {
            name: html.escape(value)
            for name, value in (self._facts() | {"scheduler file": self.scheduler_file}).items()
        }
        link = html.escape(self.dashboard_link)
        cells["dashboard"] = f'<a href="{link}" target="_blank">{link.partition("?")[0]}</a>'
        left = 'style="text-align: left"'
        rows = "".join(f"<tr><th {left}>{name}</th><td {left}>{value}</td></tr>" for name, value in cells.items())
        return f"<div><h3>daskslurm.Cluster</h3><table>{rows}</table></div>"


def _set_in_this_process() -> dict[str, Any]:
    """What `dask.config.set` has changed under `daskslurm`, which the job could not see by itself."""
    if not (config := sys.modules.get("dask.config")):
        return {}
    stored = config.collect().get("daskslurm") or {}
    current = config.get("daskslurm", None) or {}
    changed = {name: value for name, value in current.items() if stored.get(name) != value}
    return {name.replace("-", "_"): value for name, value in changed.items() if name != "presets"}


def _release(job_id: str, owner: int) -> None:
    if os.getpid() != owner:  # a forked copy of this process
        return
    with suppress(DaskSlurmError):  # whatever did not stop is cancelled below
        if (now := lookup.find(job_id)).live:
            waiting.stop(now)
        if not (job := waiting.until_released(job_id, _RELEASE_DEADLINE)) or not job.holds_nodes:
            return
    slurm_job.cancel(job_id)
