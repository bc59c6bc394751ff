"""A Dask cluster manager whose scheduler lives in a Slurm job."""

import asyncio
import math
import threading
import warnings
import weakref
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self, TypeVar, Unpack

from dask.utils import parse_timedelta
from distributed import Client
from distributed.core import Status
from distributed.deploy.cluster import Cluster as DaskCluster
from distributed.security import Security
from distributed.utils import Log, Logs, NoOpAwaitable
from tornado.ioloop import IOLoop

from daskslurm import text
from daskslurm.client import dashboard, display, jobqueue_config, watch, worker_wait
from daskslurm.client.acquire import AcquiredCluster, ClusterRequest, find_only
from daskslurm.client.lease import Lease
from daskslurm.client.options import ClusterOptions, describe_options
from daskslurm.client.scaling import Adaptive, adaptive_size, fixed_size
from daskslurm.client.worker_list import WorkerList
from daskslurm.errors import DaskSlurmError, UsageError
from daskslurm.jobs import scaling, submission, waiting
from daskslurm.jobs.status import ClusterStatus
from daskslurm.process.background import in_thread
from daskslurm.report.progress_line import ProgressLine
from daskslurm.rundir import log_format
from daskslurm.rundir.paths import RunDirectory
from daskslurm.rundir.records import Notice, Outcome, Ready, Size
from daskslurm.settings import kinds
from daskslurm.slurm import job as slurm_job

T = TypeVar("T")
_FIRST_ANSWER = 5.0
_NOT_CONNECTED = "<Not Connected>"


class _Done(NoOpAwaitable):
    """The result of `close()`, which a client awaits as it shuts its cluster down."""

    def _ipython_display_(self) -> None:
        """Show nothing for a cell that ends in `close()`."""


class Cluster(DaskCluster):
    """A Dask cluster on Slurm. Making one waits until all of its workers are there.

    It submits a job, unless you pass `allocation` or `local=True`. With `scheduler="here"`, the scheduler runs on this
    host, and `nodes` is the size to start with. Unless `idle_timeout` is set, a new job ends after 30 minutes without
    a task.

    Args:
        allocation: Start the cluster in this running job, or with `"current"` in the job that this process is in.
        shutdown_on_close: With False, the cluster goes on after `close()` and after this process. With True, it ends
            then, whoever started it. By default, a cluster that this process started ends with its last user.
        queue_timeout: How long to wait for the cluster, its time in the queue included.
        asynchronous: Return at once, for use with `await` or `async with`.
        loop: The event loop of an asynchronous cluster. By default, that is the running one.
        quiet: Show no progress.
        **options: The options of `daskslurm submit` with underscores, or dask-jobqueue's names for them. With `name`,
            the live cluster of that name is used if there is one.

    Example:
        ```python
        with daskslurm.Cluster(nodes=4, cpus_per_task=32, time="1:00:00") as cluster:
            client = cluster.get_client()
            print(client.submit(sum, [1, 2]).result())
        ```
    """

    security: Security | None = None  # A client of this cluster takes it. With None, Dask's config has the TLS files.

    def __init__(
        self,
        *,
        allocation: int | str | None = None,
        shutdown_on_close: bool | None = None,
        queue_timeout: float | str = "24h",
        asynchronous: bool = False,
        loop: IOLoop | None = None,
        quiet: bool = False,
        **options: Unpack[ClusterOptions],
    ) -> None:
        request = ClusterRequest.of(dict(options), allocation, shutdown_on_close)
        if request.has_own_jobs:
            jobqueue_config.note_if_present()
        self._begin(request, request.acquire, queue_timeout, (loop or running_loop()) if asynchronous else None, quiet)

    @classmethod
    def from_name(
        cls, name: int | str, *, queue_timeout: float | str = "24h", asynchronous: bool = False, quiet: bool = False
    ) -> Self:
        """Return the live cluster of that name or job id. This never starts one, and `close()` leaves it running.

        Example:
            ```python
            cluster = daskslurm.Cluster.from_name("ocean")
            ```
        """
        cluster = cls.__new__(cls)
        cluster._begin(None, lambda: find_only(name), queue_timeout, running_loop() if asynchronous else None, quiet)
        return cluster

    def _begin(
        self,
        request: ClusterRequest | None,
        acquire: Callable[[], AcquiredCluster],
        timeout: object,
        loop: IOLoop | None,
        quiet: bool,
    ) -> None:
        self._queue_timeout = kinds.parse(kinds.TIMEOUT, timeout, "queue_timeout")
        self._request, self._acquire, self._callers_loop = request, acquire, loop
        self._lease: Lease | None = None
        self._end_hold: Callable[[], object] = lambda: None
        self._resizing = ThreadPoolExecutor(1)  # One thread keeps an asynchronous cluster's requests in order.
        self._run: RunDirectory | None = None
        self._ready: Ready | None = None
        self._worker_list: WorkerList | None = None
        self._watch: watch.Watch | None = None
        self._starting: asyncio.Future[None] | None = None
        self._abandoned = threading.Event()
        self._is_new = self._makes_widget = self._supports_scaling = False
        self._adapting: dict[str, Adaptive] = {}  # by group
        self.job_id = self.scheduler_file = ""
        super().__init__(quiet=quiet, name=request and request.settings.name)
        if not loop:
            self._connect(ProgressLine(quiet))

    # Starting

    def _connect(self, progress: ProgressLine) -> None:
        self.status = Status.starting
        try:
            acquired = self._acquire()
            self._is_new, self.job_id = acquired.is_new, acquired.current.job.id
            self._lease = acquired.lease
            self.name = (acquired.current.stored_settings() or {}).get("name") or self.job_id

            def show(state: str) -> None:
                if self._abandoned.is_set():
                    raise DaskSlurmError("the cluster was closed before it was ready", "make a new one")
                progress.show(f"job {self.job_id}: {state}")

            current, ready = acquired.until_ready(self._queue_timeout, show)
            assert current.run
            if not self._hold(current) and self._request and not acquired.is_new:
                self._connect(progress)  # Its last holder has just left, so another is started.
                return
            if acquired.is_new and self._request and self._request.settings.scheduler == "here":
                self._wait_for_jobs(acquired, current.run, show)
            show("ready")
        except BaseException:
            self._end_hold()
            self.status = Status.closed
            raise
        with suppress(UsageError):
            self._supports_scaling = bool(scaling.cluster_settings(current.run))
        self._run, self._ready, self.scheduler_file = current.run, ready, ready.scheduler_file
        self._watch = watch.watch(ready.address, current.run, listener=self)
        self._worker_list = worker_list = WorkerList(ready.address, self._callers_loop, self._watch, self.security)
        self.scheduler_comm = worker_list.comm
        weakref.finalize(self, worker_list.close).atexit = False
        worker_list.answered.wait(_FIRST_ANSWER)
        self.status = Status.running

    def _hold(self, current: ClusterStatus) -> bool:
        """Keep the cluster up while this object is open. Return False if it is stopping already."""
        # A launcher may be killed with its notebook's step, before it can tell the head that the notebook has died.
        releases = bool(self._is_new and self._lease and self._lease.launcher and self._lease.owned)
        answer, connection = waiting.hold(current, bool(self._request and self._request.owns is False), releases)
        if connection:
            self._end_hold = weakref.finalize(self, connection.close)
        return not (answer and answer.stopping)

    def _wait_for_jobs(self, acquired: AcquiredCluster, run: RunDirectory, show: Callable[[str], None]) -> None:
        try:
            for warning in scaling.until_reached(run, self._queue_timeout, show):
                watch.warn(f"daskslurm: {warning}")
        except BaseException:
            if acquired.lease.owned or not acquired.name:
                acquired.lease.release()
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
        return self._worker_list.loop if self._makes_widget and self._worker_list else self._callers_loop

    def _call(self, call: Callable[[], T]) -> Any:
        return in_thread(call) if self.asynchronous else call()

    @property
    def status(self) -> Status:
        ended = (self._watch and self._watch.ended) or (self._run and self._run.read(Outcome))
        if ended and self._watch and self._status is Status.running:  # A client that reads this closes at once.
            self._watch.forbid_local_compute(f"the cluster of job {self.job_id} has ended")
        return Status.closed if ended else self._status

    @status.setter
    def status(self, status: Status) -> None:
        self._status = status

    @property
    def scheduler_address(self) -> str:
        return self._ready.address if self._ready else _NOT_CONNECTED

    @property
    def scheduler_info(self) -> dict[str, Any]:
        if not (self._worker_list and (known := self._worker_list.info) and self.status is Status.running):
            return {"workers": {}}
        info = display.LinkedInfo(known)
        info.link = lambda: self.dashboard_link
        return info

    @scheduler_info.setter
    def scheduler_info(self, _: object) -> None:
        """Ignore the value, which Dask's constructor sets."""

    @property
    def dashboard_link(self) -> str:
        return dashboard.link_from_here(self._ready) if self._ready else ""

    @property
    def plan(self) -> set[str]:
        return set(self.observed)

    requested = plan

    def get_client(self) -> Client:
        """Return a client of this cluster: one that is still open, or a new one.

        Example:
            ```python
            client = cluster.get_client()
            ```
        """
        return next(iter(self._clients()), None) or Client(self, asynchronous=self.asynchronous)

    def _clients(self) -> list[Client]:
        return [client for client in watch.open_clients() if client.cluster is self]

    def get_logs(self, cluster: bool = True, scheduler: bool = True, workers: Any = True) -> Any:
        """Return each node's log by its name, even after the job has ended. The scheduler's is in the first node's.

        Example:
            ```python
            print(cluster.get_logs()["node01"])
            ```
        """
        return self._call(lambda: self._read_logs(scheduler, workers))

    def _read_logs(self, scheduler: bool, workers: Any) -> Logs:
        head = self._ready and self._ready.head
        files = self._run.all_logs() if self._run else {}
        wanted = {node: path for node, path in files.items() if workers or (scheduler and node == head)}
        return Logs({node: Log(log_format.unmarked(path.read_text(errors="replace"))) for node, path in wanted.items()})

    def wait_for_workers(self, n_workers: int, timeout: float | str | None = None) -> Any:
        """Wait until `n_workers` run. If the cluster ends or cannot grow, raise `DaskSlurmError` with the cause.

        Example:
            ```python
            cluster.scale(32)
            cluster.wait_for_workers(32, timeout="30m")
            ```
        """
        if not isinstance(n_workers, int) or n_workers < 1:
            raise ValueError(f"n_workers must be a whole number, 1 or more, and not {n_workers!r}")

        run, workers = self._run, self._worker_list
        if not (run and workers):
            raise UsageError("the cluster has not started", "await it first")
        seconds, cancelled = parse_timedelta(timeout) if timeout else None, threading.Event()

        def wait() -> None:
            if not seconds:
                worker_wait.warn_if_no_room(run, n_workers)
            worker_wait.until_running(self, run, workers, n_workers, seconds or self._queue_timeout, cancelled)

        async def wait_in_thread() -> None:
            try:
                await in_thread(wait)
            finally:
                cancelled.set()

        # A client's wait_for_workers is this one, and an asynchronous client's must not block its loop.
        if self.asynchronous or any(client.asynchronous for client in self._clients()):
            return wait_in_thread()
        return wait()

    def scale(self, n: int | None = None, *, nodes: int | None = None, group: str | None = None, **others: Any) -> Any:
        """Ask for a fixed size, and return at once. The first job counts towards it, and always stays.

        Args:
            n: The number of workers, which is rounded up to whole jobs.
            nodes: The number of nodes, in place of `n`.
            group: The preset whose jobs are meant. By default, jobs are shaped like the first.

        Example:
            ```python
            cluster.scale(32)
            cluster.scale(nodes=2, group="gpu")  # Your config defines this preset.
            ```
        """
        size = fixed_size(n, nodes, others)

        def resize() -> None:
            if self._supports_scaling or group or n != len(self.scheduler_info["workers"]):
                self._ask_for(size, group)

        return self._resize(resize)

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
        """Submit and release jobs as the work comes and goes. The result's `stop()` keeps the size of that moment.

        Args:
            minimum: The least number of workers.
            maximum: The most workers. By default, there is no limit.
            minimum_nodes: The least number of nodes, in place of `minimum`.
            maximum_nodes: The most nodes, in place of `maximum`.
            idle_after: How long an idle job is kept. By default, that is 2 minutes.
            group: The preset whose jobs are meant. By default, jobs are shaped like the first.

        Example:
            ```python
            cluster.adapt(maximum_nodes=16, idle_after="5m")
            ```
        """
        idle_after = scaling.cluster_settings(self._started_run()).idle_after if idle_after is None else idle_after
        size = adaptive_size((minimum, maximum), (minimum_nodes, maximum_nodes), idle_after, others)
        return self._adapt(size, group)

    def _adapt(self, size: Size, group: str | None) -> Adaptive:
        run = self._started_run()

        def keep_size() -> None:
            if not run.read(Outcome):
                self._ask_for(scaling.present_size(run, group), group)

        self._adaptive = adaptive = Adaptive(size.minimum, size.maximum, lambda: self._resize(keep_size))

        def resize() -> None:
            self._adapting[self._ask_for(size, group)] = adaptive

        self._resize(resize)
        return adaptive

    def _resize(self, request: Callable[[], None]) -> Any:
        """Ask the head, and on an event loop do so in the background, since the answer can take seconds."""
        if not self.asynchronous:
            return request()
        # If nobody awaits it, asyncio logs its error.
        return asyncio.get_running_loop().run_in_executor(self._resizing, request)

    def _started_run(self) -> RunDirectory:
        if not self._run:
            raise UsageError("the cluster has not started", "await it first")
        return self._run

    def _ask_for(self, size: Size, group: str | None, given: Mapping[str, Any] = {}) -> str:
        """Send the request, and return the group's name."""
        row, note = scaling.send_request(self._started_run(), size, group, given)
        if earlier := self._adapting.pop(row.name, None):
            earlier.periodic_callback = False
        if note:
            warnings.warn(note, stacklevel=3)
        return row.name

    # What Dask's own cluster managers lack

    def job_script(self) -> str:
        """Return the batch script of the cluster's job.

        Example:
            ```python
            print(cluster.job_script())
            ```
        """
        if self._request and self._request.submits and (self._is_new or not self._lease):
            return submission.script(self._request.given, self._request.settings, (), to_keep=True)
        if self._lease and self._lease.is_submitted:
            return slurm_job.batch_script(self._lease.job.full_id)
        raise UsageError("daskslurm submitted no job for this cluster", "`daskslurm submit --print` shows a script")

    def ending(self) -> bool:
        """Return whether the time limit or the idle time-out is near, or the cluster has ended.

        Example:
            ```python
            for batch in batches:
                if cluster.ending():
                    break
                process(batch)
            ```
        """
        return self.status is Status.closed or bool(self._run and (self._run.read(Notice) or Notice()).what)

    # Ending

    def close(self, timeout: float | None = None) -> Any:
        """Stop the cluster and release the job that was submitted for it, unless others use it or it is to be kept.

        Example:
            ```python
            cluster.close()
            ```
        """
        return self._end(stop=self._is_owner)

    def shutdown(self) -> Any:
        """Stop the cluster, whoever started it and whoever uses it.

        Example:
            ```python
            daskslurm.Cluster.from_name("ocean").shutdown()
            ```
        """
        if self._lease:
            self._lease.own(outright=True)
        return self._end(stop=lambda: True)

    def _is_owner(self) -> bool:
        return bool(self._request and self._request.owns is not False and self._lease and self._lease.owned)

    def _ends_with_block(self) -> bool:
        """Return whether leaving a `with` block stops the cluster. One that only found it leaves it running."""
        return self._is_owner() and (self._is_new or bool(self._request and self._request.owns))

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
                with suppress(RuntimeError):  # Its loop has ended.
                    closing = client.close()
                    if client.asynchronous:
                        asyncio.ensure_future(closing)  # noqa: RUF006
            if self._worker_list:
                with suppress(RuntimeError):
                    self._worker_list.loop.add_callback(self._stop_widget)
                self._worker_list.close()
        finally:
            self.status = Status.closed
            if self._lease and stop():
                self._lease.release()
                if self._watch:  # Its thread need not wait for another client.
                    self._watch.wanted_at = -math.inf
            self._end_hold()

    def __enter__(self) -> Self:
        if self._callers_loop:
            raise TypeError("this cluster is asynchronous; use `async with`")
        return self

    def __exit__(self, *_: object) -> None:
        self._end(stop=self._ends_with_block)

    async def __aexit__(self, *_: object) -> None:
        await self._end(stop=self._ends_with_block)

    def __del__(self, *_: object) -> None:
        """Do nothing. Dask would warn of a cluster that was not closed, but here its lease closes it."""

    def __eq__(self, other: object) -> bool:
        return self is other

    __hash__ = object.__hash__

    # Display

    def _size(self) -> str:
        return display.size(self.status, self._worker_list.info if self._worker_list else None)

    def __repr__(self) -> str:
        facts = [self.job_id and f"job {self.job_id}", self._size(), self._ready.transport if self._ready else ""]
        named = f" {self.name}" if self.job_id and self.name != self.job_id else ""
        return f"<daskslurm.{type(self).__name__}{named}: {', '.join(filter(None, facts))}>"

    def _repr_html_(self, cluster_status: str | None = None) -> str:
        transport = self._ready.transport if self._ready else ""
        rows = display.table_row({"Job": self.job_id, "Size": self._size()})
        rows += display.table_row({"Transport": transport, "Scheduler file": text.path(self.scheduler_file)})
        return display.with_link(super()._repr_html_(rows + (cluster_status or "")), self.dashboard_link)

    def _stop_widget(self) -> None:
        for updates in self.periodic_callbacks.values():
            updates.stop()
            updates.callback()  # The widget then shows the end.

    def _widget(self) -> Any:
        """Return Dask's widget, which updates itself on the cluster's loop."""
        if not (self._worker_list and self.status is Status.running):
            return None
        self._makes_widget = True
        try:
            return super()._widget()
        finally:
            self._makes_widget = False


describe_options(Cluster)


def running_loop() -> IOLoop:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        raise UsageError("asynchronous=True needs a running event loop", "make the cluster in a coroutine") from None
    return IOLoop.current()
