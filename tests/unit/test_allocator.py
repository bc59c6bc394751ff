import pytest

from daskslurm.plan.model import ONE_ARENA, TUNABLES
from tests.unit.nodes import node, plan

TRIM, OWN = "MALLOC_TRIM_THRESHOLD_", "glibc.malloc.mmap_threshold=1000000"


@pytest.mark.parametrize(
    ("variables", "options", "keeps", "tunables", "trim"),
    [
        ({}, {}, True, ONE_ARENA, "65536"),
        ({}, {"threads_per_worker": 2}, True, None, "65536"),
        ({}, {"tuning": "off"}, False, None, "65536"),
        ({TRIM: "0"}, {}, False, None, "0"),
        ({}, {"worker_env": {TRIM: "1"}}, False, None, "1"),
        ({}, {"env": {TUNABLES: OWN}}, False, OWN, "65536"),
        ({TUNABLES: "glibc.pthread.rseq=0"}, {}, True, None, "65536"),
        ({"MALLOC_ARENA_MAX": "2"}, {}, True, None, "65536"),
    ],
)
def test_the_users_own_setting_wins(variables, options, keeps, tunables, trim):
    (part,) = plan([node(variables=variables)], **{"threads_per_worker": 1} | options).nodes.values()
    assert (part.keeps_memory, part.worker_role.env.get(TUNABLES), part.worker_role.env[TRIM]) == (
        keeps,
        tunables,
        trim,
    )
