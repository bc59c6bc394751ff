"""Real JupyterLab, jupyter-server-proxy and dask-labextension. No link or log holds the dashboard's token."""

import os
import shutil

import pytest

from tests.lab.user import found

pytestmark = [pytest.mark.slurm, pytest.mark.jupyter]
THROUGH_THE_PROXY = """
import crawl, dask, daskslurm, json, serving, subprocess, sys
dask.config.set({"distributed.dashboard.link": "{JUPYTERHUB_SERVICE_PREFIX}" + sys.argv[1]})
cluster = daskslurm.Cluster(**json.loads(sys.argv[2]))
held = crawl.keep_busy(cluster.get_client())
with serving.jupyter("--config=proxy.json") as (server, token):
    link, jupyters = server + cluster.dashboard_link, [("Authorization", f"token {token}")]
    secret = json.loads(subprocess.check_output(["daskslurm", "status", "--json", cluster.job_id]))["dashboard_link"]
    secret = secret.partition("?token=")[2]
    pages = crawl.crawl(link, jupyters)
    shown = link + cluster._repr_html_() + cluster.get_client()._repr_html_() + open("jupyter.log").read()
    browser = crawl.opener([])
    browser.open(f"{server}{serving.PREFIX}lab?token={token}")
    # With the token in a query, our redirect must keep the prefix.
    seen = {"query": browser.open(f"{link}?token={secret}").url == link, "leaked": secret in shown}
    print("FOUND", json.dumps(seen | {"pages": pages}))
"""


@pytest.mark.parametrize(
    ("before", "template", "options"),
    [
        pytest.param("", "proxy/{port}/status", "{}", id="login"),
        pytest.param("srun -N1", "proxy/{port}/status", '{"allocation": "current"}', id="head", marks=pytest.mark.long),
        pytest.param("", "proxy/{host}:{port}/status", '{"nodelist": "node01"}', id="named", marks=pytest.mark.long),
    ],
)
@pytest.mark.concurrent
def test_every_link_works_through_the_proxy(user, before, template, options):
    user.write("proxy.json", '{"ServerProxy": {"host_allowlist": ["10.77.0.1"]}}')
    argv = [*before.split(), *(["--mem=3G"] if before else []), "python", "-c", THROUGH_THE_PROXY, template, options]
    seen = found(user.run(argv, env={"JUPYTERHUB_SERVICE_PREFIX": "/user/owner/"}, deadline=300))
    assert seen["query"] and not seen["leaked"]
    assert {url: status for url, status in seen["pages"].items() if status != 200} == {}
    assert any(url.startswith("info/call-stacks/") for url in seen["pages"])


def test_a_cluster_from_the_side_bar_outlives_the_kernel(user):
    factory = "{module: daskslurm, class: Cluster, kwargs: {name: ocean, nodes: 2, time: '0:30:00'}}"
    config = user.write("labextension.yaml", f"labextension:\n  factory: {factory}\n")
    try:
        seen = found(user.run("python side_bar.py", env={"DASK_CONFIG": str(config)}, deadline=400))
    finally:
        for picture in user.directory.glob("*.png") if "DASKSLURM_TEST_SCREENSHOTS" in os.environ else ():
            shutil.copy(picture, os.environ["DASKSLURM_TEST_SCREENSHOTS"])
    assert seen["jobs"] == [seen["job"]] and seen["tasks"] == 60
    assert f"job {seen['job']} was cancelled; compute() raises an error" in seen["told"]
