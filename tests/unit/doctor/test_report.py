import json

from daskslurm.doctor import display, report
from daskslurm.plan import network
from daskslurm.plan.findings import Measurement
from daskslurm.plan.survey import Survey
from daskslurm.rundir.records import Outcome
from daskslurm.settings.options import Settings
from tests.unit.nodes import fabric_node


def test_equal_nodes_share_a_column_and_a_table_has_two():
    nodes = [fabric_node(1), fabric_node(2), fabric_node(3, cpus=3), fabric_node(4, cpus=5)]
    (first, rows), (second, _) = display.node_tables(nodes)
    assert (first, second) == (["", "n[1-2]", "n3"], ["", "n4"])
    assert rows[0] == ("CPUs", str(nodes[0].cpus), "3")


def test_a_report_marks_a_slow_link_and_keeps_secrets():
    nodes = (fabric_node(1), fabric_node(2))
    measured = (Measurement("n1-0", "n2-0", False, False, 2**30), Measurement("n2-0", "n1-0", False, False, 2**20))
    survey = Survey(nodes, network.candidates(nodes, None)[0], transport="tcp on ib0", measured=measured)
    found = report.build(survey, Outcome(0, ""), Settings(env={"TOKEN": "secret", "UCX_TLS": "all"}))
    assert found["modes"]["tcp"]["works"] and found["settings"]["env"] == {"UCX_TLS": "all"}
    assert "secret" not in json.dumps(found)
    assert list(display.lines(found, measured=True))[-2:] == ["  n1 -> n2  1 GiB/s", "  n2 -> n1  1 MiB/s  SLOW"]
