"""Which of Slurm's refusals and queue reasons pass with time, and which never will."""

import re

_NEVER_STARTS = re.compile(
    r"\w+Per(Job|Node)\w*|QOSMin\w+|QOSNotAllowed|AccountNotAllowed|Invalid(Account|QOS)|BadConstraints"
    r"|Partition(TimeLimit|NodeLimit|Config)|DependencyNeverSatisfied|launch[ _]failed[ _]requeued[ _]held"
)


def never_starts(reason: str) -> bool:
    return bool(_NEVER_STARTS.fullmatch(reason))


def waits_for_own_jobs(reason: str) -> bool:
    """The user or the account has all that it may have at once."""
    return bool(re.match(r"QOS|Assoc|Max\w+PerAccount", reason)) and not never_starts(reason)


def refusal_passes(printed: str) -> bool:
    """sbatch names the limit, and then says the same of all of them."""
    if re.search(r"(Max|Grp)Submit|temporarily", printed):
        return True
    return "accounting/QOS policy" in printed and not re.search(r"\b(QOS|Assoc)[A-Z]", printed)
