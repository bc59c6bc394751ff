import http.client
import os
import socket
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import dask
import pytest

from daskslurm.auth import loopback
from daskslurm.client import relay, watch
from daskslurm.client.dashboard import link_from_here
from daskslurm.report import dashboard
from daskslurm.report.ready import directions
from daskslurm.rundir.records import Ready

READY = Ready("tcp+daskslurm://10.0.0.1:1", "id", "file", "n1", 8787, "T", "tcp", 1)
DIRECT = "http://10.0.0.1:8787/status"


@pytest.mark.parametrize(
    ("template", "link", "from_a_notebook"),
    [
        ("", DIRECT, "http://localhost:99/status"),
        ("http://{host}:{port}/status", DIRECT, DIRECT),
        ("{PREFIX}proxy/{port}/status", DIRECT, "/user/a/proxy/99/status"),
        ("/proxy/absolute/{port}/status", DIRECT, "/proxy/absolute/99/status"),
        ("/proxy/{host}:{port}/workers?x=1", "/proxy/10.0.0.1:8787/workers?x=1", "/proxy/99/workers?x=1"),
        ("/rnode/{host}/{port}/status", "/rnode/10.0.0.1/8787/status", "/rnode/10.0.0.1/8787/status"),
        ("http://localhost:9000", "http://localhost:9000", "http://localhost:9000"),
    ],
)
def test_a_link_follows_the_template_and_has_no_token(monkeypatch, template, link, from_a_notebook):
    monkeypatch.setenv("PREFIX", "/user/a/")
    monkeypatch.setattr(relay, "local_port", lambda _: 99)
    assert dashboard.link(READY, template) == link and not dashboard.problem(READY, template)
    assert dashboard.link_for_owner(READY, template) == f"{link}{'&' if '?' in link else '?'}token=T"
    assert link_from_here(replace(READY, link_template=template)) == from_a_notebook


@pytest.mark.parametrize(("template", "cause"), [("{UNSET_HERE}/{port}", "UNSET_HERE"), ("/{port", "malformed")])
def test_a_template_that_cannot_be_filled_is_named(template, cause):
    with dask.config.set({"distributed.dashboard.link": template}), pytest.warns(UserWarning, match=cause):
        assert link_from_here(replace(READY, token="")) == DIRECT


def test_status_leads_to_localhost_only_if_the_port_is_ours(monkeypatch):
    template = "/proxy/{port}/status"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        ready = replace(READY, dashboard_port=port)
        direct = dashboard.link_for_owner(ready, "")
        assert dashboard.link_for_owner(ready, template) == f"/proxy/{port}/status"
        on_this_host = replace(ready, address="tcp://127.0.0.1:1")
        assert dashboard.link_for_owner(on_this_host, template) == f"/proxy/{port}/status?token=T"
        with monkeypatch.context() as patch:
            patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
            assert dashboard.link_for_owner(ready, template) == direct
    lines = "\n".join(directions(ready, "7", True, template))
    assert direct in lines and "/proxy/" not in lines and "for a link through your proxy" in lines


class Echo(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{self.headers['Authorization']}, cookie {self.headers['Cookie']}".encode())


@pytest.fixture
def port(monkeypatch):
    """A client's port on localhost, which leads to a server that shows what it was sent."""
    monkeypatch.setattr(watch, "is_connected", lambda _: True)
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield relay.local_port(replace(READY, address="tcp://127.0.0.1:1", dashboard_port=server.server_port))
        server.shutdown()


def fetch(port, headers=()):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request(
        "GET", "/status", headers={name: value.format(port=port) for name, value in dict(headers).items()}
    )
    with connection.getresponse() as response:
        return response.status, response.read().decode()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": "token jupyters", "Cookie": "jupyters=1"}, 200),
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "localhost:8000", "Origin": "http://localhost:9000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "elsewhere.example:{port}", "Origin": "http://elsewhere.example:{port}"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "no-cors"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}, 200),
        ({"Host": "hub.example", "Origin": "https://hub.example:8443"}, 200),
        ({"Host": "n1:8888", "X-Forwarded-Host": "hub.example", "Origin": "https://hub.example"}, 200),
        ({"Host": "hub.example", "Origin": "https://elsewhere.example"}, 403),
    ],
)
def test_the_port_on_localhost_adds_the_token_for_the_owners_own_pages(port, headers, status):
    answer = fetch(port, headers)
    assert answer[0] == status and ("Bearer T, cookie None" if status == 200 else "daskslurm status") in answer[1]


def test_the_port_on_localhost_leads_nowhere_once_the_cluster_is_gone(port, monkeypatch):
    monkeypatch.undo()
    assert fetch(port)[1].startswith("The cluster has ended")


def test_nobody_else_can_have_that_port_over_ipv6(port):
    if not (probe := loopback.reserve_ipv6(0)):
        pytest.skip("needs IPv6 on loopback")
    probe.close()
    with pytest.raises(OSError, match="in use"):
        socket.create_server(("::1", port), family=socket.AF_INET6)
