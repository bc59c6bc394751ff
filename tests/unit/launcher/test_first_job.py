"""What a further job asks for, from what each Slurm shows of the first."""

import pytest

from daskslurm.launcher import first_job
from daskslurm.rundir.paths import JobDirectory
from daskslurm.rundir.records import Request
from daskslurm.slurm import job, shape

SHOWN = """JobId=7 JobName=job.sh
   UserId=u(5) GroupId=g(5)
   Priority=1 Nice=0 Account=m1 QOS=regular_1
   JobState=RUNNING Reason=None Dependency=(null)
   Requeue=1 Restarts=0 BatchFlag=1 Reboot=0 ExitCode=0:0
   RunTime=00:00:01 TimeLimit=12:00:00 TimeMin=N/A
   StartTime=1000 EndTime=44230 Deadline=N/A
   Partition=regular_milan AllocNode:Sid=login:0
     Nodes=n1 CPU_IDs=0-1 Mem=2048 GRES=
   Command=/home/u/job.sh
   {}
"""


def shape_of(fields):
    return shape.of(job.parse("7", SHOWN.format(fields)), "n1")


@pytest.mark.parametrize(
    ("fields", "exclusive", "others"),
    [
        ("OverSubscribe=OK", None, ()),
        ("OverSubscribe=NO", True, ()),
        ("OverSubscribe=USER", None, ("--exclusive=user",)),
        ("OverSubscribe=NO Exclusive=NO", None, ()),
        ("OverSubscribe=NO Exclusive=NODE", True, ()),
        ("OverSubscribe=NO Exclusive=TOPO", None, ("--exclusive=topo",)),
        ("Licenses=a:2,b LicensesAlloc=a:2 WCKey=*mine", None, ("--licenses=a:2,b", "--wckey=mine")),
    ],
)
def test_sharing_and_other_options(fields, exclusive, others):
    found = shape_of(fields)
    assert (found.get("exclusive"), found["sbatch_arg"]) == (exclusive, others)
    assert found.get("cpus_per_task") == (None if exclusive else "2")


@pytest.mark.parametrize("written", ["gres:tmp:10G,gres:nic", "gres/tmp:10G,gres/nic", "gres/tmp=10G,gres/nic"])
def test_other_generic_resources_are_kept(written):
    assert shape_of(f"TresPerNode={written}")["gres"] == "tmp:10G,nic"


def test_the_time_limit_leaves_out_the_controllers_prolog():
    assert shape_of("")["time"] == "12:00:00"


ASKED, REWRITTEN = (None, "regular", "m1"), ("regular_milan", "regular_1", "m1")
MIXED = ("regular_milan", "regular", "m1")


@pytest.mark.parametrize(
    ("line", "directives", "environ", "expected"),
    [
        ("sbatch -q regular job.sh -p 3", "", {}, [MIXED, ASKED, REWRITTEN]),
        ("sbatch --comment=a b --qo regular /home/u/job.sh", "#SBATCH -q debug", {}, [MIXED, ASKED, REWRITTEN]),
        ("sbatch job.sh", "#SBATCH -q debug", {"SBATCH_QOS": "regular"}, [REWRITTEN, ASKED]),
        (
            "sbatch job.sh",
            "# A note\n#SBATCH --qos=regular # why\necho\n#SBATCH -p late",
            {},
            [MIXED, ASKED, REWRITTEN],
        ),
        ("sbatch -qregular --wrap python x.py -p 3", "", {}, [MIXED, ASKED, REWRITTEN]),
        ("sbatch job.sh", "#SBATCH -q regular", {"SLURM_EXPORT_ENV": "NONE"}, [REWRITTEN, ASKED]),
        ("sbatch job.sh", "#SBATCH -A m1", {"SBATCH_ACCOUNT": "late"}, [REWRITTEN, (None, None, "late")]),
        ("sbatch -J daskslurm -q regular job.sh", "", {}, [REWRITTEN, (None, None, "m1")]),
        ("", "#SBATCH -q regular", {}, [REWRITTEN, ASKED]),
        ("sbatch -p regular_milan -q regular_1 job.sh", "", {}, [REWRITTEN]),
    ],
)
def test_what_was_submitted_comes_first_where_it_is_known(home, monkeypatch, line, directives, environ, expected):
    monkeypatch.setattr(job, "running", lambda _: job.parse("7", SHOWN.format(f"SubmitLine={line}")))
    monkeypatch.setattr(job, "batch_script", lambda _: f"#!/bin/bash\n{directives}\n")
    monkeypatch.setenv("PATH", str(home))  # There is no sacct.
    for name, value in environ.items():
        monkeypatch.setenv(name, value)
    versions = first_job.options(JobDirectory.of("lab", "7"), Request("7", (), {}))
    assert [(one["partition"], one["qos"], one["account"]) for one in versions] == expected


@pytest.mark.parametrize(
    ("has_first_job", "like_first", "kept"),
    [(True, True, "EXPORT"), (True, False, "EXPORT PARTITION"), (False, True, "CLUSTERS EXPORT PARTITION")],
)
def test_inherited_variables(monkeypatch, has_first_job, like_first, kept):
    for name in ("CLUSTERS", "EXPORT", "PARTITION", "WAIT"):
        monkeypatch.setenv(f"SBATCH_{name}", "x")
    environ = first_job.inherited_variables(has_first_job, like_first)
    assert sorted(name.removeprefix("SBATCH_") for name in environ if name.startswith("SBATCH_")) == kept.split()


def test_only_options_that_suit_a_further_job_are_copied_from_the_script(home, monkeypatch):
    directives = "--tasks-per-node=4 --out=log --export=NONE --chdir=sub --comment=kept --wckey=mine -x n9"
    monkeypatch.setattr(job, "running", lambda _: job.parse("7", SHOWN.format("SubmitLine=sbatch job.sh")))
    monkeypatch.setattr(
        job, "batch_script", lambda _: "".join(f"#SBATCH -{one}\n" for one in f" {directives}".split(" -")[1:])
    )
    first, *_ = first_job.options(JobDirectory.of("lab", "7"), Request("7", (), {}))
    assert first["sbatch_arg"] == ("--wckey=mine", "--comment=kept", "-xn9")
