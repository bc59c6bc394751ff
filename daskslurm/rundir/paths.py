"""Every path under $DASKSLURM_HOME."""

import os
import re
import shutil
import time
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from daskslurm import text
from daskslurm.errors import DaskSlurmError
from daskslurm.rundir import store
from daskslurm.rundir.records import Jobs, Outcome, Pointer, Record, Request, Submission

T = TypeVar("T", bound=Record)

HOME_VARIABLE = "DASKSLURM_HOME"
RUN_VARIABLE = "DASKSLURM_RUN"
# The command's own copy of the ending flag, on its node's disk, where a stall of the home does not hold it up.
ENDING_VARIABLE = "DASKSLURM_ENDING"
# In a job that a cluster has submitted: the order's number, a colon, and the file with its group's settings.
ORDER_VARIABLE = "DASKSLURM_ORDER"
LOCAL = "_local"  # in place of a Slurm cluster's name
KEEP_DAYS = 30
_JOB = re.compile(r"\d+|local-[\w.-]+")
_RUN = re.compile(r"run-(\d+)")


def home() -> Path:
    return Path(os.path.abspath(os.path.expanduser(os.environ.get(HOME_VARIABLE) or "~/.daskslurm")))


def import_cache() -> Path:
    return home() / "_imports"


def cluster_names() -> list[str]:
    """The Slurm clusters that there are records of."""
    return [name for name in store.listing(home()) if name != LOCAL and JobDirectory.all(name)]


def is_job_id(name: str) -> bool:
    return bool(_JOB.fullmatch(name))


@dataclass(frozen=True)
class _Directory:
    path: Path

    def write(self, record: Record) -> None:
        store.write_record(self.path / record.FILE, record)

    def read(self, kind: type[T]) -> T | None:
        """Raises `store.Unreadable`."""
        return store.load_record(self.path / kind.FILE, kind)

    def changed(self) -> float:
        try:
            return self.path.stat().st_mtime
        except OSError:
            return time.time()


class RunDirectory(_Directory):
    """One start of a cluster."""

    @property
    def job(self) -> "JobDirectory":
        return JobDirectory(self.path.parent)

    @property
    def ending_flag(self) -> Path:
        return self.path / "ending"

    @property
    def summary_file(self) -> Path:
        return self.path / "summary.json"

    @property
    def launcher_output(self) -> Path:
        """In place of a job log, for a cluster that Python has started in an allocation or on this machine."""
        return self.path / "launcher.out"

    def group_file(self, digest: str) -> Path:
        return self.path / f"group-{digest}.json"

    def job_output(self, job: str) -> Path:
        """The job log of one that this cluster has submitted."""
        return self.path / f"job-{job}.out"

    def reserve_space(self) -> None:
        """For the two last records, so that they can be written after the disk has filled."""
        for path in (self.path / Outcome.FILE, self.summary_file):
            store.reserve(path)

    def release_space(self) -> None:
        for path in (self.path / Outcome.FILE, self.summary_file):
            store.release(path)

    def log(self, node: str) -> Path:
        return self.path / f"{node}.log"

    def logs(self) -> dict[str, Path]:
        names = sorted(name for name in store.listing(self.path) if name.endswith(".log"))
        return {name.removesuffix(".log"): self.path / name for name in names}

    def all_logs(self) -> dict[str, Path]:
        """With those of the jobs that have joined, as NODE@JOB."""
        logs = self.logs()
        for job in (job for job in (self.read(Jobs) or Jobs()).jobs if job.run):
            logs |= {f"{node}@{job.job}": path for node, path in RunDirectory(Path(job.run)).logs().items()}
        return logs

    def read_summary(self) -> dict[str, Any] | None:
        return store.read_record(self.summary_file)


class JobDirectory(_Directory):
    @classmethod
    def of(cls, cluster: str, job: str) -> "JobDirectory":
        return cls(home() / cluster / job)

    @classmethod
    def all(cls, cluster: str) -> list["JobDirectory"]:
        return [cls.of(cluster, name) for name in store.listing(home() / cluster) if is_job_id(name)]

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def cluster(self) -> str:
        return self.path.parent.name

    @property
    def full_id(self) -> str:
        """Unique at a site with several Slurm clusters."""
        return self.id if self.is_local else f"{self.id};{self.cluster}"

    @property
    def is_local(self) -> bool:
        return self.cluster == LOCAL

    @property
    def scheduler_file(self) -> Path:
        return self.path / "scheduler.json"

    def create(self) -> None:
        try:
            home().parent.mkdir(parents=True, exist_ok=True)
            for directory in (home(), self.path.parent, self.path):
                directory.mkdir(mode=0o700, exist_ok=True)
            foreign = any(path.stat().st_uid != os.geteuid() for path in (self.path.parent, self.path))
        except OSError as error:
            raise _unwritable(self.path, error.strerror) from None
        if foreign:
            raise _unwritable(self.path, "it belongs to another account")

    def runs(self) -> list[RunDirectory]:
        """Oldest first."""
        numbers = sorted(int(match[1]) for match in map(_RUN.fullmatch, store.listing(self.path)) if match)
        return [RunDirectory(self.path / f"run-{number}") for number in numbers]

    def latest_run(self) -> RunDirectory | None:
        return next(reversed(self.runs()), None)

    def new_run(self) -> RunDirectory:
        self.create()
        number = max((int(run.path.name.removeprefix("run-")) for run in self.runs()), default=0)
        while True:
            number += 1
            run = RunDirectory(self.path / f"run-{number}")
            try:
                run.path.mkdir(mode=0o700)
            except FileExistsError:
                continue
            except OSError as error:
                raise _unwritable(run.path, error.strerror) from None
            return run

    def announce(self, step: str, run: RunDirectory) -> None:
        store.write_record(self.path / f"step-{step}.json", Pointer(run.path.name))

    def announced(self, step: str) -> RunDirectory | None:
        pointer = store.load_record(self.path / f"step-{step}.json", Pointer)
        return RunDirectory(self.path / pointer.run) if pointer else None

    def changed(self) -> float:
        return max([super().changed(), *(run.changed() for run in self.runs())])


def _unwritable(path: Path, why: str | None) -> DaskSlurmError:
    fix = f"set {HOME_VARIABLE} to a writable directory of your own that all nodes see"
    return DaskSlurmError(f"cannot create {text.path(path)}: {why}", fix)


def prune(jobs: list[JobDirectory], live: Container[str]) -> None:
    """Remove what we stored for jobs that ended long ago. Files that users put beside it stay."""
    for job in jobs:
        if job.id in live or time.time() - job.changed() < KEEP_DAYS * 86400:
            continue
        for run in job.runs():
            if Request.FILE in store.listing(run.path):
                shutil.rmtree(run.path, ignore_errors=True)
        ours = re.compile(rf"step-[\d.]+json|scheduler\.json|{re.escape(Submission.FILE)}")
        try:
            for name in filter(ours.fullmatch, store.listing(job.path)):
                (job.path / name).unlink()
            job.path.rmdir()
        except OSError:
            continue
