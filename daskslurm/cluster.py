"""A Dask cluster manager whose scheduler lives in a Slurm job."""

import asyncio
import html
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any, Self, TypeVar

from dask.utils import parse_timedelta
from distributed import Client, exceptions
from distributed.core import Status
from distributed.deploy.cluster import Cluster as DaskCluster
from distributed.utils import Log, Logs, NoOpAwaitable
from tornado.ioloop import IOLoop

from daskslurm import text
from daskslurm.errors import DaskSlurmError, UsageError
from daskslurm.jobs import control, lookup, scaling, sizes, submission, waiting
from daskslurm.jobs.lease import Lease
from daskslurm.jobs.order import Obtained, Order, find_only
from daskslurm.jobs.progress import ProgressLine
from daskslurm.process.background import in_thread
from daskslurm.protocol.hellos import ListJobs
from daskslurm.report import dashboard
from daskslurm.rundir import log_format
from daskslurm.rundir.paths import RunDirectory
from daskslurm.rundir.records import Outcome, Progress, Ready, Size
from daskslurm.runtime import watch
from daskslurm.runtime.linked_client import with_link
from daskslurm.runtime.roster import LinkedInfo, Roster
from daskslurm.settings import kinds
from daskslurm.slurm import job as slurm_job

T = TypeVar("T")
_FIRST_ANSWER = 5.0
_ASK_HEAD_EVERY = 2.0
_NOT_CONNECTED = "<Not Connected>"


class _Done(NoOpAwaitable):
    """A client awaits `close()` as it shuts its cluster down."""

    def _ipython_display_(self) -> None:
        """A cell that ends in `close()` shows nothing."""


class Cluster(DaskCluster):
    """Get a cluster, and wait until it is ready: in a new job, in `allocation`, or with `local=True` on this machine.

    Keywords are the options of `daskslurm submit`, with underscores, or dask-jobqueue's names for them. With `name`,
    the live cluster of that name is used if there is one. `shutdown_on_close=False` leaves the cluster running when
    this object is closed or its process ends. `queue_timeout` bounds the whole wait. Unless `idle_timeout` is set,
    a new job ends after 30 minutes without a task. With `scheduler="here"`, the scheduler runs on this host, and
    `nodes` is the size to start with.
    """

    def __init__(
        self,
        *,
        allocation: int | str | None = None,
        shutdown_on_close: bool | None = None,
        queue_timeout: float | str = "24h",
        asynchronous: bool = False,
        loop: IOLoop | None = None,
        quiet: bool = False,
        **options: Any,
    ) -> None:
        order = Order.of(options, allocation, shutdown_on_close)
        self._begin(order, order.obtain, queue_timeout, (loop or _running_loop()) if asynchronous else None, quiet)

    @classmethod
    def from_name(
        cls, name: int | str, *, queue_timeout: float | str = "24h", asynchronous: bool = False, quiet: bool = False
    ) -> Self:
        """The live cluster of that name or job id. It never starts one, and `close()` leaves it running."""
        cluster = cls.__new__(cls)
        cluster._begin(None, lambda: find_only(name), queue_timeout, _running_loop() if asynchronous else None, quiet)
        return cluster

    def _begin(
        self, order: Order | None, obtain: Callable[[], Obtained], patience: object, loop: IOLoop | None, quiet: bool
    ) -> None:
        self._patience = kinds.parse(kinds.TIMEOUT, patience, "queue_timeout")
        self._order, self._obtain, self._callers_loop = order, obtain, loop
        self._lease: Lease | None = None
        self._run: RunDirectory | None = None
        self._ready: Ready | None = None
        self._roster: Roster | None = None
        self._watch: watch.Watch | None = None
        self._starting: asyncio.Future[None] | None = None
        self._abandoned = threading.Event()
        self._is_new = self._makes_widget = self._supports_scaling = False
        self._adapting: dict[str, scaling.Adaptive] = {}  # by group
        self.job_id = self.scheduler_file = ""
        super().__init__(quiet=quiet, name=order and order.settings.name)
        if not loop:
            self._connect(ProgressLine(quiet))

    # Starting

    def _connect(self, progress: ProgressLine) -> None:
        self.status = Status.starting
        try:
            obtained = self._obtain()
            self._is_new, self.job_id = obtained.is_new, obtained.now.job.id
            self._lease = obtained.lease
            self.name = (obtained.now.stored_settings() or {}).get("name") or self.job_id

            def show(state: str) -> None:
                if self._abandoned.is_set():
                    raise DaskSlurmError("the cluster was closed before it was ready", "make a new one")
                progress.show(f"job {self.job_id}: {state}")

            now, ready = obtained.until_ready(self._patience, show)
            assert now.run
            if obtained.is_new and self._order and self._order.settings.scheduler == "here":
                self._wait_for_jobs(obtained, now.run, show)
            show("ready")
        except BaseException:
            self.status = Status.closed
            raise
        with suppress(UsageError):
            self._supports_scaling = bool(scaling.cluster_settings(now.run))
        self._run, self._ready, self.scheduler_file = now.run, ready, ready.scheduler_file
        self._watch = watch.watch(ready.address, now.run, listener=self)
        self._roster = roster = Roster(ready.address, self._callers_loop, self._watch)
        self.scheduler_comm = roster.comm
        weakref.finalize(self, roster.close).atexit = False
        roster.answered.wait(_FIRST_ANSWER)
        self.status = Status.running

    def _wait_for_jobs(self, obtained: Obtained, run: RunDirectory, show: Callable[[str], None]) -> None:
        try:
            for warning in scaling.until_reached(run, self._patience, show):
                watch.warn(f"daskslurm: {warning}")
        except BaseException:
            if obtained.lease.owned or not obtained.name:
                obtained.lease.release()
            raise

    def __await__(self) -> Generator[Any, None, Self]:
        return self._started().__await__()

    async def _started(self) -> Self:
        if self._status is Status.created:
            self.status = Status.starting
            progress = ProgressLine(self.quiet)
            self._starting = asyncio.ensure_future(in_thread(lambda: self._connect(progress)))
        if self._starting and self._starting.get_loop() is asyncio.get_running_loop():
            try:
                await asyncio.shield(self._starting)
            except asyncio.CancelledError:
                await self._stop_starting()
                raise
        return self

    async def _stop_starting(self) -> None:
        if self._starting and not self._starting.done():
            self._abandoned.set()
            with suppress(DaskSlurmError):
                await asyncio.shield(self._starting)

    # What Dask's own cluster managers have

    @property
    def asynchronous(self) -> bool:
        with suppress(RuntimeError):
            return getattr(self._callers_loop, "asyncio_loop", None) is asyncio.get_running_loop()
        return False

    @property
    def loop(self) -> IOLoop | None:
        """A client takes its cluster's loop. With None it picks its own, so an asynchronous one works too."""
        return self._roster.loop if self._makes_widget and self._roster else self._callers_loop

    def _in_callers_way(self, call: Callable[[], T]) -> Any:
        return in_thread(call) if self.asynchronous else call()

    @property
    def status(self) -> Status:
        ended = (self._watch and self._watch.ended) or (self._run and self._run.read(Outcome))
        return Status.closed if ended else self._status

    @status.setter
    def status(self, status: Status) -> None:
        self._status = status

    @property
    def scheduler_address(self) -> str:
        return self._ready.address if self._ready else _NOT_CONNECTED

    @property
    def scheduler_info(self) -> dict[str, Any]:
        if not (self._roster and (known := self._roster.info) and self.status is Status.running):
            return {"workers": {}}
        info = LinkedInfo(known)
        info.link = lambda: self.dashboard_link
        return info

    @scheduler_info.setter
    def scheduler_info(self, _: object) -> None:
        """Dask's constructor sets it."""

    @property
    def dashboard_link(self) -> str:
        return dashboard.link_from_here(self._ready) if self._ready else ""

    @property
    def plan(self) -> set[str]:
        return set(self.observed)

    requested = plan

    def get_client(self) -> Client:
        """A client of this cluster: one that is still open, or a new one."""
        return next(iter(self._clients()), None) or Client(self, asynchronous=self.asynchronous)

    def _clients(self) -> list[Client]:
        return [client for client in watch.open_clients() if client.cluster is self]

    def get_logs(self, cluster: bool = True, scheduler: bool = True, workers: Any = True) -> Any:
        """Each node's log, by its name. The scheduler's is in the first node's. Works after the job has ended too."""

        def read() -> Logs:
            head = self._ready and self._ready.head
            files = self._run.all_logs() if self._run else {}
            wanted = {node: path for node, path in files.items() if workers or (scheduler and node == head)}
            return Logs(
                {node: Log(log_format.unmarked(path.read_text(errors="replace"))) for node, path in wanted.items()}
            )

        return self._in_callers_way(read)

    def wait_for_workers(self, n_workers: int, timeout: float | str | None = None) -> Any:
        """As in Dask. It also ends, with the cause, if the cluster does."""
        if not isinstance(n_workers, int) or n_workers < 1:
            raise ValueError(f"n_workers must be a whole number, 1 or more, and not {n_workers!r}")

        seconds, cancelled = parse_timedelta(timeout) if timeout else None, threading.Event()

        async def wait() -> None:
            try:
                await in_thread(lambda: self._wait_for(n_workers, seconds, cancelled))
            finally:
                cancelled.set()

        # A client's wait_for_workers is this one, and an asynchronous client's must not block its loop.
        if self.asynchronous or any(client.asynchronous for client in self._clients()):
            return wait()
        return self._wait_for(n_workers, seconds, cancelled)

    def _wait_for(self, wanted: int, timeout: float | None, cancelled: threading.Event) -> None:
        if not (self._run and self._roster):
            raise UsageError("the cluster has not started", "await it first")
        planned = (self._run.read(Progress) or Progress("")).expected_workers
        ask_at = time.monotonic() + _ASK_HEAD_EVERY
        if wanted > planned and not timeout and not self._has_groups():
            cause = f"waiting for {wanted} workers, but job {self.job_id} has room for {planned}"
            warnings.warn(f"{cause}; unless you start others yourself, none will come", stacklevel=3)
        began, deadline = time.monotonic(), timeout or self._patience
        while self.status is Status.running:
            running = sum(one["status"] == "running" for one in self.scheduler_info["workers"].values())
            if running >= wanted and self._roster.asked_at > began:
                return
            if self._roster.lacks_certificate and self._roster.asked_at > began:
                fix = "name it in your Dask config, or first make a Client(cluster, security=...)"
                raise UsageError("the cluster uses TLS, and this process has no certificate", fix)
            if time.monotonic() > began + deadline:
                if running >= wanted:
                    return
                raise _too_few_workers(running, wanted, deadline)
            if time.monotonic() > ask_at and running < wanted:
                if answer := control.ask(self._run, ListJobs):
                    scaling.check_prospects(answer)
                ask_at = time.monotonic() + _ASK_HEAD_EVERY
            self._roster.hurry()
            if cancelled.wait(0.1):
                return
        now = lookup.find(self._run.job.full_id)
        raise DaskSlurmError("the cluster is closed", "make a new one") if now.live else waiting.why_gone(now)

    def _has_groups(self) -> bool:
        return bool(self._run and (answer := control.ask(self._run, ListJobs)) and answer.groups)

    def scale(self, n: int | None = None, *, nodes: int | None = None, group: str | None = None, **others: Any) -> Any:
        """Keep `n` workers, rounded up to whole jobs, or that many `nodes`. The first job counts, and always stays."""
        size = sizes.fixed(n, nodes, others)
        if group or n != len(self.scheduler_info["workers"]) or self._has_groups():
            self._ask_for(size, group)
        return _Done() if self.asynchronous else None

    def adapt(  # type: ignore[override]
        self,
        minimum: int = 0,
        maximum: float | None = None,
        *,
        minimum_nodes: int | None = None,
        maximum_nodes: int | None = None,
        idle_after: float | str | None = None,
        group: str | None = None,
        **others: Any,
    ) -> Any:
        """Follow the work, within so many workers or nodes. An idle job is kept for `idle_after`."""
        run = self._started_run()
        idle_after = scaling.cluster_settings(run).idle_after if idle_after is None else idle_after
        size = sizes.adaptive((minimum, maximum), (minimum_nodes, maximum_nodes), idle_after, others)
        name = self._ask_for(size, group)
        self._adapting[name] = adaptive = scaling.Adaptive(run, size, group, name)
        self._adaptive = adaptive
        return adaptive

    def _started_run(self) -> RunDirectory:
        if not self._run:
            raise UsageError("the cluster has not started", "await it first")
        return self._run

    def _ask_for(self, size: Size, group: str | None) -> str:
        """Returns the group's name."""
        row, note = scaling.ask_for(self._started_run(), size, group)
        if earlier := self._adapting.pop(row.name, None):
            earlier.periodic_callback = False
        if note:
            warnings.warn(note, stacklevel=3)
        return row.name

    # Ours

    def job_script(self) -> str:
        """The batch script of the cluster's job."""
        if self._order and self._order.submits and (self._is_new or not self._lease):
            return submission.script(self._order.given, self._order.settings, (), to_keep=True)
        if self._lease and self._lease.is_submitted:
            return slurm_job.batch_script(self._lease.job.full_id)
        raise UsageError("daskslurm submitted no job for this cluster", "`daskslurm submit --print` shows a script")

    def ending(self) -> bool:
        """Is the time limit or the idle time-out near, or has the cluster ended?"""
        return self.status is Status.closed or bool(self._run and watch.notice_of(self._run).what)

    # Ending

    def close(self, timeout: float | None = None) -> Any:
        """Stop the cluster and release the job that was submitted for it, unless it is meant to outlive this object."""
        return self._end(stop=self._is_owner)

    def shutdown(self) -> Any:
        """Stop the cluster, whoever started it."""
        return self._end(stop=lambda: True)

    def _is_owner(self) -> bool:
        return bool(self._order and self._order.owns is not False and self._lease and self._lease.owned)

    def _ends_with_block(self) -> bool:
        """A `with` block that only found the cluster leaves it to the object that started it."""
        return self._is_owner() and (self._is_new or bool(self._order and self._order.owns))

    def _end(self, stop: Callable[[], bool]) -> Any:
        if self.asynchronous:
            return asyncio.ensure_future(self._end_soon(stop))
        self._end_now(stop)
        return _Done()

    async def _end_soon(self, stop: Callable[[], bool]) -> None:
        await self._stop_starting()
        await in_thread(lambda: self._end_now(stop))

    def _end_now(self, stop: Callable[[], bool]) -> None:
        self._abandoned.set()
        if self._watch:
            self._watch.listeners.discard(self)
        self.status = Status.closing
        try:
            for client in self._clients():
                with suppress(RuntimeError):  # its loop has ended
                    # On its own loop, that gives a coroutine.
                    asyncio.ensure_future(client.close()) if client.asynchronous else client.close()
            if self._roster:
                with suppress(RuntimeError):
                    self._roster.loop.add_callback(self._stop_widget)
                self._roster.close()
        finally:
            self.status = Status.closed
            if self._lease and stop():
                self._lease.release()

    def __enter__(self) -> Self:
        if self._callers_loop:
            raise TypeError("this cluster is asynchronous; use `async with`")
        return self

    def __exit__(self, *_: object) -> None:
        self._end(stop=self._ends_with_block)

    async def __aexit__(self, *_: object) -> None:
        await self._end(stop=self._ends_with_block)

    def __del__(self, *_: object) -> None:
        """Dask's warns of a cluster that was not closed. Here its lease sees to that."""

    def __eq__(self, other: object) -> bool:
        return self is other

    __hash__ = object.__hash__

    # Display

    def _size(self) -> str:
        if (status := self.status) is not Status.running:
            return "closed" if status is Status.closing else status.name
        if not (self._roster and self._roster.info):
            return "its scheduler does not answer"
        workers = self.scheduler_info["workers"].values()
        return f"{text.count(len(workers), 'worker')} on {text.count(len({one['host'] for one in workers}), 'node')}"

    def __repr__(self) -> str:
        facts = [self.job_id and f"job {self.job_id}", self._size(), self._ready.transport if self._ready else ""]
        named = f" {self.name}" if self.job_id and self.name != self.job_id else ""
        return f"<daskslurm.Cluster{named}: {', '.join(filter(None, facts))}>"

    def _repr_html_(self, cluster_status: str | None = None) -> str:
        rows = [
            {"Job": self.job_id, "Size": self._size()},
            {
                "Transport": self._ready.transport if self._ready else "",
                "Scheduler file": text.path(self.scheduler_file),
            },
        ]
        cell = '<td style="text-align: left; overflow-wrap: anywhere;"><strong>{}:</strong> {}</td>'
        cells = ("".join(cell.format(name, html.escape(value)) for name, value in row.items()) for row in rows)
        page = super()._repr_html_("".join(f"<tr>{line}</tr>" for line in cells) + (cluster_status or ""))
        return with_link(page, self.dashboard_link)

    def _stop_widget(self) -> None:
        for updates in self.periodic_callbacks.values():
            updates.stop()
            updates.callback()  # so that it shows the end

    def _widget(self) -> Any:
        """Dask's, which updates itself on the cluster's loop."""
        if not (self._roster and self.status is Status.running):
            return None
        self._makes_widget = True
        try:
            return super()._widget()
        finally:
            self._makes_widget = False


def _too_few_workers(running: int, wanted: int, timeout: float) -> TimeoutError:
    if hasattr(exceptions, "WorkerStartTimeoutError"):  # older Dasks raise the plain one
        return exceptions.WorkerStartTimeoutError(running, wanted, timeout)
    return TimeoutError(f"Only {running}/{wanted} workers arrived after {timeout}")


def _running_loop() -> IOLoop:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        raise UsageError("asynchronous=True needs a running event loop", "make the cluster in a coroutine") from None
    return IOLoop.current()
