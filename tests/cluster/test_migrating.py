"""A script that moves to us means what it meant."""

import json
import re

import pytest

from tests.lab.hosts import wait_until
from tests.lab.user import Job, found

pytestmark = pytest.mark.slurm
MEMORY = "distributed.worker.memory"


@pytest.mark.parametrize("through", ["--config", "DASK_CONFIG"])
@pytest.mark.concurrent
def test_empty_sections_and_quoted_numbers(user, through):
    content = 'distributed:\n  dashboard:\n  nanny:\n  worker:\n    profile:\n    memory: {target: "0.55"}\n'
    path = user.write("dask.yaml", content)
    flags, env = (f"--config {path}", {}) if through == "--config" else ("", {"DASK_CONFIG": path})
    roles = found(user.up("-w node01", f"{flags} -- python describe.py {MEMORY}.target array.chunk-size", env).wait())
    for role in (roles["workers"]["node01-0"], roles["scheduler"], roles["command"]):
        assert (role[f"{MEMORY}.target"], role["array.chunk-size"]) == (0.55, "128MiB")


@pytest.mark.concurrent
def test_an_empty_section_that_dask_may_fail_on_is_named(user):
    job = user.up("-N1", "-- true", {"DASK_CONFIG": user.write("dask.yaml", "distributed: {scheduler: }")})
    log = job.wait(None)
    assert "(exit 0)" in log or ("(exit 2)" in log and "remove its empty sections" in log), log


@pytest.mark.concurrent
def test_the_command_sees_the_batch_scripts_variables(user):
    script = "export SLURM_TMPDIR=/tmp/own OMP_NUM_THREADS=1 MKL_NUM_THREADS=9; mkdir -p $SLURM_TMPDIR\n"
    script += "env > before; exec daskslurm up --workers-per-node 1 --threads-per-worker 1 -- sh -c "
    script += "'env > after; python describe.py \\$OMP_NUM_THREADS \\$OPENBLAS_NUM_THREADS \\$MKL_NUM_THREADS'"
    log = user.batch("-N1 -w node01 -n2 -c1 --mem=2G", script).wait()
    before, after = (
        dict(re.findall(r"^(SLURM_\w+|SRUN_\w+)=(.*)", (user.directory / name).read_text(), re.MULTILINE))
        for name in ("before", "after")
    )
    assert after == before | {"SLURM_OVERLAP": "1"} and after["SLURM_NTASKS"] == "2"
    worker = found(log)["workers"]["node01-0"]
    assert [worker[f"${name}_NUM_THREADS"] for name in ("OMP", "OPENBLAS", "MKL")] == ["1", "1", "2"]
    assert worker["spill"].startswith("/tmp/own/") and "MKL_NUM_THREADS=9 is lowered to 2" in log


@pytest.mark.concurrent
def test_srun_runs_in_the_command_and_in_a_task(user):
    code = "import distributed, subprocess\n"
    code += (
        "run = lambda: sorted(subprocess.check_output('srun hostname', shell=True, text=True, timeout=30).split())\n"
    )
    code += "print(run(), distributed.Client().submit(run).result())"
    log = user.up("-w node[01-02] --mem=2G", ["--", "python", "-c", code]).wait()
    assert "['node01', 'node02'] ['node01', 'node02']" in log and "warning" not in log
    log = user.up("-N2", "-- srun echo copy").wait()
    assert log.count("\ncopy") == 2 and "srun may start several copies" in log


HANDLER = (
    "import signal, sys, time; signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7)); print('set'); time.sleep(60)"
)
WAIT = "echo set; until [ -e release ]; do sleep 0.1; done"


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["python", "-c", HANDLER], 7),
        (["bash", "-c", f'python -c "{HANDLER}"; exit $?'], 7),
        (["bash", "-c", f"trap 'echo bye' EXIT; trap 'exit 7' USR1; {WAIT}"], 7),
        (["bash", "-c", f"trap 'echo bye' EXIT; {WAIT}"], 0),
        (["bash", "-c", f"trap 'echo bye' EXIT; trap 'exit 7' USR1; trap - USR1; {WAIT}"], 0),
        (["bash", "late.sh"], 0),
        (["timeout", "-s", "USR1", "100", "sh", "-c", WAIT], 0),
        (["srun", "-n1", "sh", "-c", WAIT], 0),
    ],
    ids=[
        "handler",
        "handler under a shell",
        "trap",
        "only an exit trap",
        "trap removed",
        "trap to come",
        "wrapper",
        "srun",
    ],
)
@pytest.mark.concurrent
def test_a_warning_signal_reaches_only_what_handles_it(user, command, status):
    user.write("late.sh", f"trap 'echo bye' EXIT\n{WAIT}\ntrap 'exit 7' USR1\n")
    job = user.up("-N1", ["--", *command]).expect("\nset\n")
    user.run(f"scancel --signal=USR1 --batch {job.id}")
    if not status:
        job.expect("SIGUSR1 was received")
        user.run("sleep 1")
        user.write("release", "")
    job.wait(status)


@pytest.mark.concurrent
def test_each_script_of_a_shell_command_has_its_helpers_on_the_workers(user):
    step = "import distributed, helper; print('got', distributed.Client().submit(helper.name, pure=False).result())"
    for name in ("one", "two"):
        user.write(f"{name}/helper.py", f"def name(): return {name!r}")
        user.write(f"{name}/step.py", step)
    user.write("steps.sh", "set -e; python one/step.py; (cd two; python step.py); python one/step.py")
    assert re.findall(r"^got (\w+)", user.up("-N2", "-- bash steps.sh").wait(), re.MULTILINE) == ["one", "two", "one"]


@pytest.mark.concurrent
def test_a_second_script_does_not_take_a_running_scripts_helper(user):
    ask = "print('got', client.submit(helper.name, pure=False).result())\n"
    start = "import distributed, helper, os\nclient = distributed.Client()\n"
    for name in ("one", "two"):
        user.write(f"{name}/helper.py", f"def name(): return {name!r}")
    user.write("two/step", start + ask)
    user.write("one/step.py", f"{start}{ask}os.system('python -u two/step')\n{ask}")
    log = user.up("-N1", "-- python one/step.py").wait()
    assert re.findall(r"^got (\w+)", log, re.MULTILINE) == ["one", "one"] and "RuntimeError: daskslurm: " in log
    assert "each have their own helper" in log


@pytest.mark.concurrent
def test_a_preload_and_a_memory_limit_as_dask_worker_takes_them(user):
    for name in ("by_file", "by_name"):
        user.write(f"{name}.py", f"import os\ndef dask_setup(worker): os.environ['{name}'] = worker.name")
    user.write("not_for_workers.py", "def dask_setup(scheduler): scheduler.workers")
    assert "gone.py is not" in user.up("-N1", "--preload gone.py").wait(69)
    flags = "--preload not_for_workers --preload by_file.py --preload by_name --memory-limit 0.25"
    flags += " -- python describe.py $by_file $by_name"
    worker = found(user.up("-w node01 --mem=2G", flags).wait())["workers"]["node01-0"]
    assert (worker["$by_file"], worker["$by_name"], worker["memory"]) == ("node01-0", "node01-0", 2**29)


def test_dask_jobqueues_keywords_and_sbatchs_flags(user):
    keywords = "cores=2, memory='2GiB', processes=1, queue='main', walltime='00:10:00', "
    keywords += "job_extra_directives=['--comment demo', '-w node03'], job_script_prologue=['export A=b']"
    code = f"import daskslurm, os; cluster = daskslurm.Cluster({keywords})\n"
    code += "print(cluster.get_client().submit(os.getenv, 'A').result(), flush=True)\n"
    code += "os.system('squeue --me -ho %c,%m,%l,%k,%N')"
    assert user.python(code) == "b\n2,2G,10:00,demo,node03\n"
    flags = "-n 2 --gres gpu:1 --mem-per-cpu 0.5GiB --sbatch-arg=--hold"
    job = Job(user, user.run(f"daskslurm submit --detach {flags}").strip())
    assert (job.field("NumTasks"), job.field("MinMemoryCPU")) == ("2", "512M") and "gpu:1" in job.field("TresPerNode")
    assert "is threads-per-worker" in user.run("daskslurm submit --nthreads 2", status=2)
    assert "--sbatch-arg" in user.run("daskslurm submit --switches 1", status=2)


@pytest.mark.concurrent
def test_the_ids_of_an_array(user):
    array = user.up("--array=1-2%1 -w node01").id

    def status(index):
        return json.loads(user.run(f"daskslurm status --json {array}_{index}"))["state"]

    wait_until(lambda: status(1) == "running", "the first task", pause=0.3)
    assert (
        status(2) == status("[2%1]") == "pending" and user.run(f"daskslurm exec {array}_1 -- echo hi") == "node01: hi\n"
    )
    code = f"import daskslurm, os, threading; threading.Timer(1, os.system, ['daskslurm down {array}_1']).start()\n"
    assert "77" in user.python(code + f"print(daskslurm.connect('{array}_2').submit(abs, -77).result())")
    assert status(1) == "ended" and "Start worker" in user.run(f"daskslurm logs {array}_1")


@pytest.mark.concurrent
def test_a_crash_with_several_threads_names_hdf5(user):
    code = "import ctypes, distributed; distributed.Client().submit(ctypes.string_at, 0).exception()"
    flags = ["--threads-per-worker=2", "--set=distributed.scheduler.allowed-failures=1", "--", "python", "-c", code]
    assert user.up("-N1 -c2", flags).wait().count("NetCDF and HDF5 need --threads-per-worker 1") == 1


@pytest.mark.concurrent
def test_netcdf_files_are_read_in_parallel_with_no_flag(user):
    """With this little memory for four CPUs, workers would otherwise have several threads."""
    log = user.up("-N1 -c4 --mem=2G", "-- python netcdf.py").wait()
    assert found(log) == [17.5] * 15 and "restarting" not in log
    assert "2 workers (1 thread," in log and "since netCDF4 is installed" in log


@pytest.mark.concurrent
def test_the_batch_scripts_take_our_options(user):
    log = user.sbatch("-N1 sbatch/tcp.sh --workers-per-node 1 --device cpu -- echo --not-ours").wait()
    assert "1 node, 1 worker" in log and "\n--not-ours\n" in log
