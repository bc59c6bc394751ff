"""UCX connections while one end holds the GIL. Under UCXX alone these break, or end in a segmentation fault."""

import json
import re

import pytest

pytestmark = [pytest.mark.slurm, pytest.mark.rapids]
# Below the stall, so that a short test shows what a long task would.
IMPATIENT_DASK = "--set distributed.comm.timeouts.connect=3s"


def stall(user, flags, cases):
    log = user.up("-N2 -c1 --mem=2G", f"--mode ucx {flags} -- python stall.py {cases}").wait()
    assert "SIGSEGV" not in log
    return [json.loads(line) for line in re.findall(r"^FOUND (.*)$", log, re.MULTILINE)]


@pytest.mark.parametrize(
    "flags",
    [
        "--security auth",
        pytest.param("--security none", marks=pytest.mark.long),
        pytest.param("--env UCXPY_PROGRESS_MODE=blocking", marks=pytest.mark.long),
    ],
)
@pytest.mark.concurrent
def test_a_caller_that_stalls_keeps_its_connections(user, flags):
    assert stall(user, flags, "caller") == [{"answers": ["Worker"] * 20, "same workers": True}]


@pytest.mark.parametrize("security", ["auth", pytest.param("none", marks=pytest.mark.long)])
def test_every_role_waits_for_a_busy_listener_and_none_for_a_dead_one(user, security):
    waited, cancelled, seconds = stall(user, f"--security {security} {IMPATIENT_DASK}", "listener cancelled dead")
    assert waited == {"answers": ["Worker"] * 3, "same workers": True}
    assert cancelled == {"answers": {"ends": ["TimeoutError"], "overwritten": False}, "same workers": True}
    assert seconds < 30  # the stall that the peer died in would have lasted that long


@pytest.mark.long
def test_our_own_deadline_closes_a_connection_and_harms_nobody(user):
    (outlasted,) = stall(user, IMPATIENT_DASK, "deadline")  # a patient Dask would dial again, and succeed
    assert outlasted == {"answers": ["CommClosedError", "Worker"], "same workers": True}


@pytest.mark.long
def test_a_host_that_falls_silent_is_noticed_and_its_work_is_done_elsewhere(user, firewall):
    job = user.up("-N3 --no-kill", "--mode ucx --min-nodes 2 --node-timeout 6 -- python hold.py").expect("holding")
    firewall("node03", "iifname ib0 drop")
    job.expect("warning: going on without node03")
    user.write("release", "")
    assert "the sum is 20540" in job.expect("the command succeeded (exit 0)").log


@pytest.mark.parametrize("package", ["daskslurm", "distributed_ucxx"])
@pytest.mark.concurrent
def test_under_security_none_the_command_needs_only_dask(user, package):
    code = f"import sys; sys.modules['{package}'] = None; import distributed\n"
    code += "print('sum', distributed.Client().submit(sum, [1, 2]).result())"
    assert "sum 3" in user.up("-N1", ["--mode=ucx", "--security=none", "--", "python", "-c", code]).wait()


@pytest.mark.concurrent
def test_the_users_client_preload_still_runs_beside_ours(user):
    user.write("mine.py", "def dask_setup(client): print('my preload ran')")
    env = {"DASK_DISTRIBUTED__CLIENT__PRELOAD": "['mine.py']"}
    code = "import distributed; distributed.Client(); print(distributed.comm.registry.get_backend('ucx'))"
    log = user.up("-N1", ["--mode=ucx", "--security=none", "--", "python", "-c", code], env).wait()
    assert "my preload ran" in log and "daskslurm.comm.ucx.OpenBackend" in log
