"""A real JupyterHub, whose SlurmSpawner runs JupyterLab as a job."""

import os
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.lab.user import Job, found

PROXY = shutil.which("configurable-http-proxy")


def obstacle():
    if not (find_spec("jupyterhub") and find_spec("batchspawner")):
        return "needs jupyterhub and batchspawner"
    # PyPI has a program of the same name. It drops a websocket's subprotocol, which Bokeh needs.
    if not (PROXY and b"node" in Path(PROXY).read_bytes().partition(b"\n")[0]):
        return "needs npm's configurable-http-proxy on PATH, readable by all"
    return ""


pytestmark = [pytest.mark.slurm, pytest.mark.jupyter, pytest.mark.long]


@pytest.mark.skipif(bool(obstacle()), reason=obstacle())
def test_the_widget_works_under_a_hub_and_no_log_holds_the_token(user):
    config = 'distributed:\n  dashboard:\n    link: "{JUPYTERHUB_SERVICE_PREFIX}proxy/{port}/status"\n'
    user.run("mkdir -p .config/dask")
    user.write(".config/dask/link.yaml", config)
    try:
        seen = found(user.run(["python", "hub.py", PROXY], deadline=900))
    finally:
        for picture in user.directory.glob("*.png") if "DASKSLURM_TEST_SCREENSHOTS" in os.environ else ():
            shutil.copy(picture, os.environ["DASKSLURM_TEST_SCREENSHOTS"])
    link = re.fullmatch(r"http://127.0.0.1:8000/user/owner/proxy/(\d+)/status", seen["url"])
    assert link and seen["tasks"] == 60, seen
    assert [seen["scaled"], seen["idle"], seen["busy"]] == ["2 workers", "1 to 3 workers", "1 to 3 workers"]

    # An empty or unsaved file would hold no token either, so each must show a trace of this run.
    token, port = Job(user, seen["job"]).record("ready")["token"], link[1]
    traces = {
        "hub.ipynb": f"/user/owner/proxy/{port}/status",
        "hub.log": f"Notebook server job {seen['server']} started at node",
        "proxy.log": f"/user/owner/proxy/{port}/status/ws",
        f"server-{seen['server']}.log": f"ws://localhost:{port}/status/ws",
    }
    for name, trace in traces.items():
        content = (user.directory / name).read_text()
        assert trace in content and token not in content, name
