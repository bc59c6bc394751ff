"""A Jupyter server under a hub's prefix, and a headless browser."""

import os
import secrets
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

PREFIX = "/user/owner/"


@contextmanager
def jupyter(*options):
    """Yields its address and its token."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    token, home = secrets.token_hex(), os.getcwd()
    argv = ["jupyter-lab", "--no-browser", "--ip=127.0.0.1", f"--port={port}", f"--ServerApp.base_url={PREFIX}"]
    argv += ["--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    argv += ["--LabApp.extension_manager=readonly", *options]
    env = os.environ | {"JUPYTER_TOKEN": token, "HOME": home}
    settings = Path(home, ".jupyter/lab/user-settings/@jupyterlab/apputils-extension")
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    with open("jupyter.log", "a") as log, subprocess.Popen(argv, env=env, stdout=log, stderr=log) as server:
        try:
            while server.poll() is None and not _listens(port):
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}", token
        finally:
            server.terminate()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def chromium():
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = "/usr/bin/chromium"
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in [*flags.split(), "disable-sync", "window-size=1600,1100", f"user-data-dir={tempfile.mkdtemp()}"]:
        options.add_argument(f"--{flag}")
    return webdriver.Chrome(options, webdriver.ChromeService("/usr/bin/chromedriver"))


RECTANGLES = """
const sources = [...(window.Bokeh?.documents[0]?.all_models ?? [])].filter(model => model.data?.worker_thread);
return Math.max(0, ...sources.map(source => source.data.key.filter(key => String(key).includes('sleep')).length));
"""
