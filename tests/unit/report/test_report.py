import random

from hypothesis import given
from hypothesis import strategies as st

from daskslurm.report import failures as report
from daskslurm.rundir.paths import RunDirectory
from daskslurm.rundir.records import Failure, Outcome, Phase

failures = st.lists(
    st.builds(
        Failure,
        host=st.sampled_from(["n1", "n2", "n3"]),
        phase=st.sampled_from(Phase),
        cause=st.sampled_from("abc"),
        status=st.sampled_from([69, 70]),
        consequence=st.booleans(),
        time=st.integers(0, 2),
    ),
    min_size=1,
)


@given(failures, st.integers())
def test_any_order_gives_the_same_ranking_with_causes_first(records, seed):
    ranked = report.rank(records)
    assert report.rank(random.Random(seed).sample(records, len(records))) == ranked
    assert ranked[0].first.consequence == all(record.consequence for record in records)


def test_the_report(tmp_path):
    (tmp_path / "n03.log").touch()
    records = [Failure("n01", Phase.RUNNING, "the command exited with status 1", consequence=True)]
    records += [Failure(host, Phase.WORKERS, "no ib0", "leave it out", 69, time=1) for host in ("n07", "n03")]
    assert report.closing_lines(Outcome(69, "", failures=tuple(records)), RunDirectory(tmp_path)) == [
        "failed on n[03,07] while starting workers (exit 69)",
        "  cause  no ib0",
        "  fix    leave it out",
        f"  log    {tmp_path}/n03.log",
    ]
