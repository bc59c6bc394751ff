"""Error counters around a job, and `doctor`. A node's RDMA ports are files mounted over its /sys/class."""

import json

import pytest

from tests.lab.ports import write_port

pytestmark = pytest.mark.slurm


@pytest.fixture
def fit_port(alter, user):
    def fit(node, **details):
        tree = user.directory / f"class-{node}"
        (tree / "net").mkdir(parents=True)
        port = write_port(tree / "infiniband", "mlx5_0", **details)
        for counter in port.glob("*counters/*"):
            counter.chmod(0o666)
        # The entries of /sys/class/net are relative links, which work from any directory at that depth.
        alter(node, f"cp -a /sys/class/net/. {tree}/net; mount --bind {tree} /sys/class", "umount /sys/class")
        return port

    return fit


def rise(port, status=0):
    return ["--", "sh", "-c", f"echo 7 > {port}/counters/symbol_error; exit {status}"]


RISEN = "fabric: node02 mlx5_0 port 1 symbol_error +7 (link error)"


@pytest.mark.long
def test_every_spelling_of_the_check_sees_a_counter_rise(user, fit_port):
    port = fit_port("node01", counters={"symbol_error": 0})
    spellings = {
        "": "warn",
        "daskslurm: {fabric-check: true}": "warn",
        "daskslurm: {fabric_check: 'True'}": "warn",
        "daskslurm: {fabric-check: off}": "off",
        "--fabric-check=yes": "warn",
        "--fabric-check=False": "off",
        "DASK_DASKSLURM__FABRIC_CHECK=True": "warn",
        "DASK_DASKSLURM__FABRIC_CHECK=0": "off",
    }
    for spelling, meaning in spellings.items():
        (port / "counters/symbol_error").write_text("0\n")
        user.write("site.yaml", spelling if spelling.startswith("daskslurm") else "")
        flags = ["--config=site.yaml", *[spelling] * spelling.startswith("--")]
        env = dict([spelling.split("=")]) if spelling.startswith("DASK") else {}
        output = user.run(["srun", "-w", "node01", "daskslurm", "up", *flags, *rise(port)], env=env)
        assert ("symbol_error +7" in output) == (meaning == "warn"), spelling
        assert ("fabric: not checked" in output) == (meaning == "off"), spelling
        assert "quiet" not in output


def test_fail_gives_74_under_a_command_that_succeeded(user, fit_port):
    port = fit_port("node02", counters={"symbol_error": 0, "link_downed": 255, "port_xmit_data": 5})
    job = user.up("-N2", ["--fabric-check=FAIL", *rise(port)])
    log = job.wait(74)
    assert RISEN in log and "1 saturated, so not known" in log and "failed on node02" in log
    assert {"node": "node02", "counter": "symbol_error", "rise": 7}.items() <= job.record("summary")["fabric"][
        "changes"
    ][0].items()


def test_a_failure_report_tells_of_errors_and_of_a_link_that_went_down(user, fit_port):
    port = fit_port("node02", counters={"symbol_error": 0})
    wait = "echo holding; until [ -e release ]; do sleep 0.1; done"
    job = user.up("-N2", ["--fabric-check=fail", *rise(port, 3)[:-1], f"{wait}; {rise(port, 3)[-1]}"]).expect("holding")
    user.lab.switch.shell("ip link set node02-ib0 down; ip link set node02-ib0 up")
    user.write("release", "")
    report = job.wait(3).partition("failed on")[2]
    assert "symbol_error +7" in report and "node02 ib0 carrier_down_count +1" in report


def test_doctor_folds_equal_nodes_and_flags_the_odd_one(user, fit_port):
    for node in ("node01", "node02"):
        fit_port(node)
    fit_port("node03", state="1: DOWN")
    fit_port("node04", rate="100 Gb/sec (2X HDR)")
    output = user.run("salloc -Q -N4 daskslurm doctor")
    assert "node[01-02]" in output.splitlines()[0] and "ib0 10 Gb/s" in output
    assert "odd: node03: RDMA ports: mlx5_0:1 DOWN 200 Gb/s, where others have mlx5_0:1 ACTIVE 200 Gb/s" in output
    assert "odd: node04: RDMA ports: mlx5_0:1 ACTIVE 100 Gb/s" in output
    assert "tcp     4 nodes, 4 workers" in output and "node03: no active RDMA port: mlx5_0:1 is DOWN" in output
    findings = json.loads(user.run("salloc -Q -N4 daskslurm doctor --json --mode ib", status=69))
    assert findings["nodes"]["node04"]["rdma_ports"][0]["rate"] == 100
    assert findings["modes"]["tcp"]["works"] and not findings["modes"]["ib"]["works"]


def test_doctor_finds_a_slow_link(alter, user):
    alter("node02", "tc qdisc add dev ib0 root tbf rate 100mbit burst 256k latency 50ms", "tc qdisc del dev ib0 root")
    links = json.loads(user.run("salloc -Q -N3 daskslurm doctor --bandwidth --json"))["links"]
    assert len(links) == 3
    (slow,) = (link for link in links if link["from"] == "node02")
    assert slow["slow"] and slow["to"] == "node03" and slow["bytes_per_second"] < 14e6
    user.assert_nothing_left()


def test_driver_statistics_are_what_ethtool_shows(user):
    code = "from daskslurm.node import ethtool\nfor k, v in ethtool.statistics('eth0').items(): print(f'{k}: {v}')"
    theirs = [line.strip() for line in user.lab.login.root("ethtool", "-S", "eth0").splitlines()[1:]]
    assert user.python(code).splitlines() == theirs != []
