import pytest

from daskslurm.plan.model import ARENAS
from tests.unit.nodes import node, plan

TRIM, TUNABLES = "MALLOC_TRIM_THRESHOLD_", "GLIBC_TUNABLES"


@pytest.mark.parametrize(
    ("variables", "options", "keeps", "arenas", "trim"),
    [
        ({}, {}, True, "1", None),
        ({}, {"threads_per_worker": 4, "workers_per_node": 3}, True, None, None),
        ({}, {"workers_per_node": 1}, True, None, None),
        ({}, {"tuning": "off"}, False, None, "65536"),
        ({TRIM: "0"}, {}, False, None, "0"),
        ({}, {"worker_env": {TRIM: "1"}}, False, None, "1"),
        ({}, {"env": {TUNABLES: "glibc.malloc.mmap_threshold=1000000"}}, False, None, "65536"),
        ({TUNABLES: "glibc.pthread.rseq=0"}, {}, True, "1", None),
        ({TUNABLES: "glibc.malloc.arena_max=2"}, {}, True, None, None),
        ({ARENAS: "2"}, {}, True, None, None),
        ({}, {"worker_env": {ARENAS: "2"}}, True, "2", None),
    ],
)
def test_the_users_own_setting_wins(variables, options, keeps, arenas, trim):
    (part,) = plan([node(variables=variables)], **{"threads_per_worker": 1} | options).nodes.values()
    env = part.worker_role.env
    assert (part.keeps_memory, env.get(ARENAS), env.get(TRIM)) == (keeps, arenas, trim)
