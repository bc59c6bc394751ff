"""A further job that Slurm has suspended is silent, and yet keeps its data and its place in its group."""

from daskslurm.head.actions import ClusterStep
from daskslurm.head.autoscale import groups
from daskslurm.head.autoscale.state import Job
from daskslurm.protocol import roles
from daskslurm.protocol.session import longest_silence


def silent_jobs(step: ClusterStep) -> list[Job]:
    """Return the jobs to ask Slurm about, early enough for its answer to come before they would be given up."""
    since = step.now - longest_silence(step.state.settings.node_timeout) / 2
    return [job for job in step.state.autoscale.by_id.values() if job.heard_at < since]


def suspended(step: ClusterStep, job: Job) -> None:
    if job.suspended_since is None:
        job.suspended_since = job.heard_at
        step.tell_scheduler(roles.JobSuspended(job.id, True))
        groups.warn(step, f"Slurm has suspended job {job.id}; its tasks and results wait until it is resumed")
    job.heard_at = step.now


def resumed(step: ClusterStep, job: Job) -> None:
    assert job.suspended_since is not None
    job.limit.ends_at += step.now - job.suspended_since  # Suspended time does not count towards the limit.
    job.suspended_since = None
    step.tell_scheduler(roles.JobSuspended(job.id, False))
