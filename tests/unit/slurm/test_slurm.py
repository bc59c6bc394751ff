import pytest

from daskslurm.head.limit import TimeLimit
from daskslurm.slurm import job, place, task
from daskslurm.slurm.job import Share
from daskslurm.slurm.place import Place

STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "n[1-2]", "SLURM_PROCID": "0"}
PTY = STEP | {"SLURM_PTY_PORT": "1"}


@pytest.mark.parametrize(
    ("environ", "ancestor", "terminal", "expected"),
    [
        ({}, None, True, Place.OUTSIDE),
        (PTY, "batch", False, Place.SHELL),  # submitted from a step, whose variables leak
        (STEP, "interactive", True, Place.SHELL),
        (PTY, "1", False, Place.TASK),  # a step inside a terminal's
        (PTY, "0", True, Place.TERMINAL),
        (STEP | {"SLURM_STEP_NUM_TASKS": "1"}, "0", True, Place.TERMINAL),  # Jupyter's, under batchspawner
        (STEP | {"SLURM_STEP_NUM_TASKS": "2"}, "0", True, Place.TASK),
        (STEP, None, False, Place.TASK),  # from here on, containers
        ({"SLURM_JOB_ID": "7", "SLURM_PROCID": "0"}, None, False, Place.SHELL),
        (STEP | {"SLURM_STEP_ID": "4294967290"}, None, True, Place.SHELL),
    ],
)
def test_shell_or_task(environ, ancestor, terminal, expected):
    assert place.classify(environ, ancestor, terminal, no_output=False) is expected


SHOWN = """JobId=70 ArrayJobId=7 ArrayTaskId=1 JobName=other
   UserId=u(5) GroupId=g(5)
   JobState=PENDING Reason=None
JobId=7 ArrayJobId=7 ArrayTaskId=2 JobName=a JobState=FAILED name
   UserId=u(5) GroupId=g(5) MCS_label=N/A
   JobState=RUNNING Reason=None Dependency=(null)
   Requeue=1 Restarts=2 BatchFlag=1 Reboot=0 ExitCode=0:0
   RunTime=00:00:01 TimeLimit=00:10:00 TimeMin=N/A
   StartTime=1000 EndTime=1600 Deadline=N/A
   PreemptEligibleTime=1000 PreemptTime=None
     Nodes=a[08-09] CPU_IDs=0-3,8 Mem=4096 GRES=gpu:a100:2(IDX:0,2),gpu:1g.5gb:1(IDX:3),nic:1(IDX:0)
     Nodes=b1 CPU_IDs=0 Mem=0 GRES=
   StdOut=/my dir/out
"""


def test_a_job_as_scontrol_shows_it():
    found = job.parse("7", SHOWN)
    assert (found.state, found.restarts, found.end, found.preempted, found.output) == (
        "RUNNING",
        2,
        1600,
        False,
        "/my dir/out",
    )
    assert found.shares == {"a08": Share(2**32, 3, 5), "a09": Share(2**32, 3, 5), "b1": Share(None, 0, 1)}


@pytest.mark.parametrize(
    ("gres", "count"),
    [("gpu(CNT:4)", 4), ("gpu:a100(CNT:2),nic(CNT:1)", 2), ("gpu:3090(CNT:2)", 2), ("gpu_mem(CNT:4)", 0), ("gpu:2", 2)],
)
def test_gpus_that_have_no_device_files_are_counted(gres, count):
    assert job.parse("7", SHOWN.replace("Mem=0 GRES=", f"Mem=0 GRES={gres}")).shares["b1"].gpus == count


def test_only_a_choice_of_gpus_that_the_user_made_is_passed_on():
    environ = {"CUDA_VISIBLE_DEVICES": "1", "ROCR_VISIBLE_DEVICES": "1"}
    assert task.job_variables(environ) == environ and not task.without_job(environ)
    assert task.job_variables(environ | {"SLURM_JOB_GPUS": "3"}) == {"SLURM_JOB_GPUS": "3"}


def test_a_job_without_a_limit_has_an_end_only_once_it_is_preempted():
    unlimited = SHOWN.replace("00:10:00", "UNLIMITED")
    assert job.parse("7", unlimited).end is None
    assert job.parse("7", unlimited.replace("PreemptTime=None", "PreemptTime=1540")).end == 1600


@pytest.mark.parametrize(
    ("shown", "state", "holds_nodes"),
    [("SIGNALING", "RUNNING", True), ("SUSPENDED", "SUSPENDED", True), ("COMPLETING", "COMPLETING", False)],
)
def test_states_of_a_job_that_has_started(shown, state, holds_nodes):
    found = job.parse("7", SHOWN.replace("JobState=RUNNING", f"JobState={shown}"))
    assert (found.state, found.holds_nodes) == (state, holds_nodes)


def test_all_the_cpus_of_a_job():
    environ = {"SLURM_JOB_CPUS_PER_NODE": "1,8(x2)", "SLURM_STEP_NUM_NODES": "3"}
    assert task.job_cpus(environ) == 17 and task.job_cpus(environ | {"SLURM_STEP_NUM_NODES": "2"}) is None


@pytest.mark.parametrize(("limit", "ahead"), [(3600, 120), (240, 120), (60, 30)])
def test_grace_is_scaled_down_for_short_jobs(limit, ahead):
    assert limit - TimeLimit(limit, limit).warning_time(120) == ahead


@pytest.mark.parametrize(
    ("asked", "each", "total"),
    [
        ("TresPerNode=gres:gpu:a100:2", 2, 4),
        ("TresPerNode=gres/gpu", 1, 2),
        ("TresPerJob=gres/gpu=3", None, 3),
        ("", 0, 0),
    ],
)
def test_gpus_where_node_data_is_private(asked, each, total):
    found = job.parse("7", SHOWN.partition("     Nodes=")[0] + f"   NodeList=n[1-2]\n   {asked}\n")
    assert found.shares == dict.fromkeys(["n1", "n2"], Share(gpus=each)) and found.gpus == (total,)
