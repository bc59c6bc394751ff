import pytest

from daskslurm.head import fabric as fabric_report
from daskslurm.node import counters, rdma
from daskslurm.node.counters import CONGESTION, LINK, OPERATION, RETRY
from daskslurm.protocol.agent import Stopped
from tests.lab.ports import write_port


def report(tmp_path, before, after, folder="counters"):
    readings = []
    for values in (before, after):
        write_port(tmp_path, "mlx5_bond_0", **{folder: values})
        readings.append(counters.read_ports(tmp_path))
    return fabric_report.judge(["n1"], {"n1": Stopped(counters.compare(*readings))}, "warn")


@pytest.mark.parametrize(
    ("name", "before", "after", "line"),
    [
        ("symbol_error", 3, 5, "n1 mlx5_bond_0 port 1 symbol_error +2 (link error)"),
        ("symbol_error", 3, 3, "1 counter on 1 node compared, all quiet"),
        ("port_xmit_wait", 0, 10**6, "all quiet"),
        ("port_xmit_discards", 0, 5, "all quiet"),
        ("port_xmit_discards", 0, 50, "+50 (loss or retry)"),
        ("link_downed", 255, 255, "1 saturated, so not known; not checked on n1"),
        ("local_link_integrity_errors", 10, 15, "+5 or more, saturated"),
        ("symbol_error", 9, 0, "1 reset, so not known"),
        ("symbol_error", 9, 4, "+4 or more, reset"),
        ("symbol_error", "N/A (no PMA)", "N/A (no PMA)", "1 unreadable, so not known; not checked on n1"),
        ("port_xmit_data", 0, 10**9, "not checked on n1"),
    ],
)
def test_one_counter(tmp_path, name, before, after, line):
    lines = "\n".join(report(tmp_path, {name: before}, {name: after}).lines)
    assert line in lines and ("quiet" in lines) == ("quiet" in line)


def test_the_worst_few_are_listed_and_all_are_recorded(tmp_path):
    rises = {"out_of_sequence": 9000, "packet_seq_err": 900, "duplicate_request": 90, "out_of_buffer": 80}
    rises |= {
        "req_cqe_error": 102,
        "resp_cqe_error": 8,
        "resp_cqe_flush_error": 8,
        "link_downed": 1,
        "lifespan": 10,
        "req_cqe_flush_error": 99,
    }
    fabric = report(tmp_path, dict.fromkeys(rises, 0), rises, "hw_counters")
    assert [line.split()[5] for line in fabric.lines[:4]] == [
        "link_downed",
        "req_cqe_error",
        "out_of_sequence",
        "packet_seq_err",
    ]
    assert fabric.lines[4] == "fabric: and 2 more in summary.json" and len(fabric.record["changes"]) == 6


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("rx_crc_errors_phy", LINK),
        ("link_down_events_phy", LINK),
        ("rx_prio0_discards", RETRY),
        ("rx_out_of_buffer", RETRY),
        ("tx_errors", OPERATION),
        ("rx_prio3_pause", CONGESTION),
        ("rx12_wqe_err", None),
        ("rx_queue_0_drops", None),
        ("rx_xdp_drop", None),
        ("rx_corrected_bits_phy", None),
        ("fec_uncorrected_blocks", LINK),
        ("rx_steer_missed_packets", None),
        ("interrupts", None),
        ("tx_deferred_ok", None),
    ],
)
def test_driver_statistics_are_classed_by_the_counters_name(name, kind):
    assert counters.driver_class(name) == kind


def test_ports(tmp_path):
    write_port(tmp_path, "mlx5_3", state="1: DOWN", rate="2.5 Gb/sec (1X SDR)")
    write_port(tmp_path, "rxe0", rate="")
    assert [(port.name, port.active, port.rate) for port in rdma.find_ports(tmp_path)] == [
        ("mlx5_3:1", False, 2.5),
        ("rxe0:1", True, 0),
    ]
