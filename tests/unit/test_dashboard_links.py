import os
import socket
from dataclasses import replace

import dask
import pytest

from daskslurm.report import dashboard
from daskslurm.report.ready import directions
from daskslurm.rundir.records import Ready

READY = Ready("tcp+daskslurm://10.0.0.1:1", "id", "file", "n1", 8787, "T", "tcp", 1, takes_token_in_path=True)
DIRECT = "http://10.0.0.1:8787/status?token=T"


@pytest.mark.parametrize(
    ("template", "link"),
    [
        ("", DIRECT),
        ("http://{host}:{port}/status", DIRECT),
        ("{PREFIX}proxy/{port}/status", "/user/a/proxy/8787/token=T/status"),
        ("/proxy/{host}:{port}/workers?x=1", "/proxy/10.0.0.1:8787/token=T/workers?x=1"),
        ("/proxy/{port}", "/proxy/8787/token=T/status"),
        ("/proxy/{port}/", "/proxy/8787/token=T/status"),
        ("https://ood.example/rnode/{host}/{port}/status", "https://ood.example/rnode/10.0.0.1/8787/token=T/status"),
        ("http://localhost:9000", "http://localhost:9000/token=T/status"),
    ],
)
def test_a_link_follows_the_template_and_has_the_token(monkeypatch, template, link):
    monkeypatch.setenv("PREFIX", "/user/a/")
    assert dashboard.link(READY, template) == link and not dashboard.problem(READY, template)
    assert "token" not in dashboard.link(READY, template, token=False)


def test_a_cluster_of_the_first_release_takes_it_only_in_the_query():
    assert dashboard.link(replace(READY, takes_token_in_path=False), "/proxy/{port}/x") == "/proxy/8787/x?token=T"


@pytest.mark.parametrize(("template", "cause"), [("{UNSET_HERE}/{port}", "UNSET_HERE"), ("/{port", "malformed")])
def test_a_template_that_cannot_be_filled_is_named(template, cause):
    with dask.config.set({"distributed.dashboard.link": template}), pytest.warns(UserWarning, match=cause):
        assert dashboard.link_from_here(READY) == DIRECT


def test_a_printed_link_takes_the_token_to_localhost_only_if_the_port_is_ours(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        ready = replace(READY, dashboard_port=port, link_template="/proxy/{port}/status")
        direct = dashboard.link(ready, "")
        assert dashboard.link_to_print(ready) == f"/proxy/{port}/token=T/status"
        with monkeypatch.context() as patch:
            patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
            assert dashboard.link_to_print(ready) == direct
    assert dashboard.link_to_print(ready) == direct
    lines = "\n".join(directions(ready, "7", True, ready.link_template))
    assert direct in lines and "/proxy/" not in lines and "needs a port on localhost" in lines
