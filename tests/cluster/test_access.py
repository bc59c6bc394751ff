"""The owner gets in, from anywhere; a second account gets nothing."""

import json
import shutil
import stat

import pytest

from tests.lab.hosts import wait_until
from tests.lab.user import PROJECT, found

pytestmark = pytest.mark.slurm
PEERS = """
import daskslurm, json, sys
client = daskslurm.connect(sys.argv[1])
worker, nanny = client.run(lambda dask_worker: (dask_worker.address, dask_worker.nanny)).popitem()[1]
print("FOUND", json.dumps([client.scheduler.address, worker, nanny]))
"""
BARE_CLIENT = """
import sys
sys.modules["distributed_ucxx"] = sys.modules["ucxx"] = None
from distributed import Client
client = Client(scheduler_file=sys.argv[1])
print("got", client.submit(sum, client.scatter([20, 22])).result(timeout=60))
"""
FETCH = """
import http.client, json, sys
def status(target, path, **headers):
    connection = http.client.HTTPConnection(target, timeout=30)
    connection.request("GET", path, headers=headers)
    return connection.getresponse().status
socket = {"Upgrade": "websocket", "Connection": "Upgrade"}
socket |= {"Sec-WebSocket-Version": "13", "Sec-WebSocket-Key": "a" * 22 + "=="}
target, query = sys.argv[1:]
pages = [status(target, path + query) for path in ("/health", "/info/main/logs.html", "/json/counts.json")]
print("FOUND", json.dumps([*pages, status(target, "/eventstream" + query, **socket)]))
"""
FORWARD = """
import asyncio, daskslurm, sys, threading
host, port = sys.argv[2].split("//")[1].split(":")
async def pump(reader, writer):
    while data := await reader.read(65536): writer.write(data)
    writer.close()
async def forward(reader, writer):
    far_reader, far_writer = await asyncio.open_connection(host, port)
    await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))
loop = asyncio.new_event_loop()
near = loop.run_until_complete(asyncio.start_server(forward, "127.0.0.1", 0)).sockets[0].getsockname()[1]
threading.Thread(target=loop.run_forever, daemon=True).start()
with daskslurm.connect(sys.argv[1], via=f"localhost:{near}") as client:
    print("got", client.submit(sum, [20, 22]).result(), "at", client.scheduler.address)
"""


@pytest.mark.parametrize("mode", ["tcp", pytest.param("ucx", marks=pytest.mark.rapids)], scope="class")
class TestEveryMode:
    @pytest.fixture(scope="class")
    @classmethod
    def job(cls, class_user, mode):
        job = class_user.up("-N2", f"--mode {mode}").ready()
        yield job
        class_user.run(f"daskslurm down {job.id}")
        job.wait()

    def test_a_bare_client_works_from_the_login_node(self, job):
        assert "got 42" in job.user.python(BARE_CLIENT, job.scheduler_file)

    def test_a_second_account_gets_nothing(self, lab, job, stranger):
        guarded = found(job.user.python(PEERS, job.id))
        stock = [address.replace("+daskslurm", "") for address in guarded]
        place = {"host": lab["node04"]}  # on the fast network too
        stranger.run("daskslurm doctor --local")  # which makes a key of their own
        answers = found(stranger.run(["python", "knock.py", *guarded, *stock], **place))
        assert all("it holds another key" in answer for answer in answers[:3]), answers
        assert all("Error" in answer for answer in answers[3:]), answers
        assert found(job.user.run(["python", "knock.py", *guarded], **place)) == [
            "Scheduler",
            "Worker",
            "Nanny",
        ]


class TestOneCluster:
    @pytest.fixture(scope="class")
    @classmethod
    def job(cls, class_user):
        return class_user.up("-N2").ready()

    def test_a_missing_key_is_an_error_at_once(self, job):
        output = job.user.python(BARE_CLIENT, job.scheduler_file, env={"DASKSLURM_HOME": "/tmp/elsewhere"}, status=1)
        assert "cannot read the key" in output and "the same DASKSLURM_HOME" in output and "Timed out" not in output

    def test_through_a_forwarded_port(self, job):
        assert "got 42 at tcp+daskslurm://localhost:" in job.user.python(
            FORWARD, job.id, job.record("ready")["address"]
        )

    def test_bad_openings_and_idle_connections_do_no_harm(self, job):
        before = job.node_log("node01").count("\n") + job.log.count("\n")
        assert "the owner gets 42" in job.user.run(["python", "bad_openings.py", job.directory])
        assert job.node_log("node01").count("\n") + job.log.count("\n") - before < 20

    def test_pages_and_websockets_need_the_token(self, job, stranger):
        ready = job.record("ready")
        target = f"10.77.0.1:{ready['dashboard_port']}"
        for query in ("", "?token=", "?token=guess"):
            assert found(stranger.python(FETCH, target, query)) == [403] * 4
        assert found(job.user.python(FETCH, target, f"?token={ready['token']}")) == [200, 200, 200, 101]
        assert f"ssh -N -L {ready['dashboard_port']}:{target} owner@login" in job.log

    @pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs chromium and chromium-driver")
    def test_the_task_stream_draws_in_a_browser(self, job):
        seen = found(job.user.run(f"python browse.py {job.id}"))
        assert seen["without"] == 403 and "daskslurm status JOB" in seen["refusal"]
        assert len(seen["tasks"]) == 2 and all(seen["tasks"]) and "token" not in seen["url"]
        assert len(seen["sessions"]) == 2 and job.record("ready")["token"] not in str(seen["sessions"])

    def test_a_clients_port_on_localhost_serves_only_its_owner(self, job, stranger):
        code = f"import daskslurm, json; c = daskslurm.connect({job.id})\n"
        notebook = job.user.terminal(["python", "-c", code + "print('FOUND', json.dumps(c.dashboard_link)); input()"])
        notebook.expect('/status"\n')
        target = found(notebook.shown).removeprefix("http://").removesuffix("/status")
        assert target.startswith("localhost:") and found(stranger.python(FETCH, target, "")) == [403] * 4
        assert found(job.user.python(FETCH, target, "")) == [200, 200, 200, 101]
        notebook.type("\n")
        notebook.wait()

    def test_workers_open_no_http_port(self, lab, job):
        listening = [line for line in lab["node02"].root("ss", "-ltnpH").splitlines() if "slurm" not in line]
        assert len(listening) == 2 and all("10.78.0.2:" in line for line in listening)  # the nanny and the worker

    def test_secrets_stay_in_private_files(self, lab, job):
        key, token = (job.user.state / "auth/key").read_text().split()[1], job.record("ready")["token"]
        seen = [job.log, job.scheduler_file.read_text(), job.node_log("node01"), job.node_log("node02")]
        seen += [lab[node].root("ps", "-eww", "e", "-o", "args") for node in ("node01", "node02")]
        assert not any(key in one or token in one for one in seen)
        for path in (job.user.state, *job.user.state.rglob("*")):
            assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path


@pytest.mark.parametrize(
    "flags",
    [
        "",
        pytest.param("--start-method spawn", marks=pytest.mark.long),
        pytest.param("--mode ucx", marks=pytest.mark.rapids),
    ],
)
@pytest.mark.concurrent
def test_libraries_do_not_notice(user, flags):
    log = user.up("-N2 --mem=2G", f"{flags} -- python libraries.py").wait()
    assert "all features work" in log and "restarting" not in log
    assert "Dask Performance Report" in (user.directory / "report.html").read_text()


@pytest.mark.concurrent
def test_tls_with_the_certificate_from_the_docs(user, stranger):
    recipe = (PROJECT / "docs/security.md").read_text().split("```bash\n")[1].split("```")[0]
    env = {"HOME": str(user.directory)}
    user.run(["bash", "-ec", recipe], env=env)
    job = user.up("-N2", "--security tls", env).ready()
    address = json.loads(job.scheduler_file.read_text())["address"]
    assert address.startswith("tls://") and "got 42" in user.python(BARE_CLIENT, job.scheduler_file, env=env)
    assert "Error" in found(stranger.run(["python", "knock.py", address.replace("tls", "tcp")]))[0]


@pytest.mark.concurrent
def test_none_is_stock_dask_with_one_warning(user, stranger):
    job = user.up("-N1", "--security none").ready()
    address = json.loads(job.scheduler_file.read_text())["address"]
    assert address.startswith("tcp://") and job.log.count("can run code as you") == 1
    assert found(stranger.run(["python", "knock.py", address])) == ["Scheduler"]


@pytest.mark.concurrent
def test_connect_reports_a_root_cause_a_deadline_and_an_end(user):
    def error(arguments):
        return user.python(f"import daskslurm; daskslurm.connect({arguments})", status=1).splitlines()[-1]

    failing = user.up("-w node[01-02]", "--interface ib7")
    assert f"job {failing.id} failed on node[01-02] while checking nodes: no interface ib7" in error(failing.id)
    held = user.up("--hold")
    assert "not ready within 1 s: in the queue (JobHeldUser)" in error(f"{held.id}, timeout=1")
    user.run(f"scancel {held.id}")
    wait_until(lambda: held.over, "the job to go")
    assert "has ended (CANCELLED) without starting a cluster" in error(held.id)
