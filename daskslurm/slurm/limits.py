"""Which of Slurm's refusals and queue reasons pass with time, and which never will."""

import re
from enum import StrEnum, auto

from daskslurm.slurm.job import SlurmJob

# Slurm also shows InvalidAccount, InvalidQOS, BadConstraints, PartitionNodeLimit and PartitionConfig for jobs that it
# starts later, such as once its database or the partition's nodes are back.
_NEVER_IN_THIS_PARTITION = re.compile(
    r"\w+Per(Job|Node)\w*|QOSMin\w+|QOSNotAllowed|AccountNotAllowed|PartitionTimeLimit"
)
_NEVER_ANYWHERE = re.compile(r"DependencyNeverSatisfied|launch[ _]failed[ _]requeued[ _]held")
_ORDINARY = re.compile(r"Priority|Resources|Nodes required for job are DOWN, DRAINED or reserved.*")
_OUTAGE = re.compile(r"inactive or drain|submissions disabled|not available now|temporarily|maintenance", re.IGNORECASE)


class RefusalKind(StrEnum):
    PERMANENT = auto()
    LIMIT = auto()  # It passes as the user's other jobs end.
    OUTAGE = auto()  # It passes when Slurm takes jobs again.


def never_starts(job: SlurmJob) -> bool:
    """Return whether the job's reason is final. For a job with several partitions, the reason is that of only one."""
    in_one_partition = "," not in job.partition and _NEVER_IN_THIS_PARTITION.fullmatch(job.reason)
    return bool(in_one_partition or _NEVER_ANYWHERE.fullmatch(job.reason))


def is_ordinary_wait(reason: str) -> bool:
    """Return whether the job only waits for its turn."""
    return bool(_ORDINARY.fullmatch(reason))


def waits_for_own_jobs(reason: str) -> bool:
    """Return whether the user or the account already has all that it may have at once."""
    return bool(re.match(r"QOS|Assoc|Max\w+PerAccount", reason)) and not _NEVER_IN_THIS_PARTITION.fullmatch(reason)


def kind_of_refusal(printed: str) -> RefusalKind:
    """Classify sbatch's error. For a limit, it prints the limit's name, and then one text for all limits."""
    unnamed_limit = "accounting/QOS policy" in printed and not re.search(r"\b(QOS|Assoc)[A-Z]", printed)
    if unnamed_limit or re.search(r"(Max|Grp)Submit", printed):
        return RefusalKind.LIMIT
    return RefusalKind.OUTAGE if _OUTAGE.search(printed) else RefusalKind.PERMANENT
