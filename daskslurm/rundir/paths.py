"""Define every path under $DASKSLURM_HOME."""

import math
import os
import random
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from daskslurm import text
from daskslurm.errors import DaskSlurmError
from daskslurm.rundir import store
from daskslurm.rundir.records import Jobs, Outcome, Pointer, Record, Request, Submission

S = TypeVar("S")
T = TypeVar("T", bound=Record)

HOME_VARIABLE = "DASKSLURM_HOME"
HOME_FIX = f"set {HOME_VARIABLE} to a writable directory of your own that all nodes see"
RUN_VARIABLE = "DASKSLURM_RUN"
# This names the command's copy of the ending flag. It is on the node's disk, in case the home directory stalls.
ENDING_VARIABLE = "DASKSLURM_ENDING"
# In a job that a cluster has submitted, this holds the submission's number, a colon, and its group's settings file.
SUBMISSION_VARIABLE = "DASKSLURM_ORDER"
LOCAL = "_local"  # in place of a Slurm cluster's name
KEEP_DAYS = 30
_JOB = re.compile(r"\d+|local-[\w.-]+")
_ENDED = re.compile(r"(.+)@(\d+)")  # an empty file beside a local cluster's directory, with the time of its end
_PRUNED_AT_ONCE = 20
_RUN = re.compile(r"run-(\d+)")


def home() -> Path:
    return Path(os.path.abspath(os.path.expanduser(os.environ.get(HOME_VARIABLE) or "~/.daskslurm")))


def make_private(path: Path) -> None:
    """Create a directory two levels under the home. Each level that is created is open only to this account."""
    home().parent.mkdir(parents=True, exist_ok=True)
    for directory in (home(), path.parent, path):
        directory.mkdir(mode=0o700, exist_ok=True)


def import_cache() -> Path:
    return home() / "_imports"


def cluster_names() -> list[str]:
    """Return the Slurm clusters that there are records of."""
    return [
        name for name in store.listing(home()) if name != LOCAL and any(map(is_job_id, store.listing(home() / name)))
    ]


def few_to_prune(items: list[S]) -> list[S]:
    """Return a few at random. Pruning checks only those, so that its time does not grow with the history."""
    return random.SystemRandom().sample(items, min(len(items), _PRUNED_AT_ONCE))


def local_ends() -> dict[str, int]:
    """Return when each local cluster ended, from one listing. Slurm cannot tell of those, nor do their ids."""
    marks = filter(None, map(_ENDED.fullmatch, store.listing(home() / LOCAL)))
    return {mark[1]: int(mark[2]) for mark in marks}


def is_job_id(name: str) -> bool:
    return bool(_JOB.fullmatch(name))


@dataclass(frozen=True)
class _Directory:
    path: Path

    def write(self, record: Record) -> None:
        store.write_record(self.path / record.FILE, record)

    def read(self, kind: type[T]) -> T | None:
        """Return the record, or None if there is none. Raise `store.Unreadable` if it cannot be used."""
        return store.load_record(self.path / kind.FILE, kind)

    def changed(self) -> float:
        try:
            return self.path.stat().st_mtime
        except OSError:
            return time.time()


class RunDirectory(_Directory):
    """Each start of a cluster has such a directory for its records and logs."""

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
    def journal_file(self) -> Path:
        return self.path / "journal.jsonl"

    @property
    def launcher_output(self) -> Path:
        """Return the file that replaces the job log when Python starts a cluster in an allocation or locally."""
        return self.path / "launcher.out"

    def group_file(self, digest: str) -> Path:
        return self.path / f"group-{digest}.json"

    def job_output(self, job: str) -> Path:
        """Return the log of a job that this cluster has submitted."""
        return self.path / f"job-{job}.out"

    def reserve_space(self) -> None:
        """Reserve space for the two last records, so that they can be written after the disk has filled."""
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
        """Return the nodes' logs, with those of the jobs that have joined under NODE@JOB."""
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

    @classmethod
    def newest_first(cls, cluster: str) -> Iterator["JobDirectory"]:
        """Order jobs by name alone: Slurm's ids rise, and local clusters that have not marked their end come first."""
        ends = local_ends() if cluster == LOCAL else {}
        ids = filter(is_job_id, store.listing(home() / cluster))
        order = sorted(ids, key=lambda name: int(name) if name.isdigit() else ends.get(name, math.inf), reverse=True)
        return (cls.of(cluster, name) for name in order)

    def exists(self) -> bool:
        return os.path.exists(self.path) or self.id in store.listing(self.path.parent)

    def mark_end(self, ended: bool) -> None:
        """Set or remove what `local_ends` reads. A process id, and so the job's, may be used again."""
        with suppress(OSError, DaskSlurmError):
            if earlier := local_ends().get(self.id):
                self.path.with_name(f"{self.id}@{earlier}").unlink()
            if ended:
                self.path.with_name(f"{self.id}@{time.time_ns()}").touch(0o600)

    @property
    def local_host(self) -> str:
        return self.id.removeprefix("local-").rpartition("-")[0]

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def cluster(self) -> str:
        return self.path.parent.name

    @property
    def full_id(self) -> str:
        """Return an id that is unique at a site with several Slurm clusters."""
        return self.id if self.is_local else f"{self.id};{self.cluster}"

    @property
    def is_local(self) -> bool:
        return self.cluster == LOCAL

    @property
    def scheduler_file(self) -> Path:
        return self.path / "scheduler.json"

    def create(self) -> None:
        try:
            make_private(self.path)
            foreign = any(path.stat().st_uid != os.geteuid() for path in (self.path.parent, self.path))
        except OSError as error:
            raise _unwritable(self.path, error.strerror) from None
        if foreign:
            raise _unwritable(self.path, "it belongs to another account")

    def runs(self) -> list[RunDirectory]:
        """Return the job's runs, oldest first."""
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

    def set_run_of_step(self, step: str, run: RunDirectory) -> None:
        store.write_record(self.path / f"step-{step}.json", Pointer(run.path.name))

    def run_of_step(self, step: str) -> RunDirectory | None:
        pointer = store.load_record(self.path / f"step-{step}.json", Pointer)
        return RunDirectory(self.path / pointer.run) if pointer else None

    def changed(self) -> float:
        return max([super().changed(), *(run.changed() for run in self.runs())])

    def is_expired(self) -> bool:
        return time.time() - self.changed() >= KEEP_DAYS * 86400

    def remove(self) -> None:
        """Remove what we stored. Files that users put beside it stay."""
        for run in self.runs():
            if Request.FILE in store.listing(run.path):
                shutil.rmtree(run.path, ignore_errors=True)
        ours = re.compile(rf"step-[\d.]+json|scheduler\.json|{re.escape(Submission.FILE)}")
        with suppress(OSError):
            for name in filter(ours.fullmatch, store.listing(self.path)):
                (self.path / name).unlink()
            self.path.rmdir()
            if self.is_local:
                self.mark_end(False)


def _unwritable(path: Path, why: str | None) -> DaskSlurmError:
    return DaskSlurmError(f"cannot create {text.path(path)}: {why}", HOME_FIX)
