"""A Jupyter server under a hub's prefix, and a headless browser."""

import json
import os
import secrets
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
from selenium import webdriver
from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

PREFIX = "/user/owner/"
OFFLINE = [
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]


@contextmanager
def jupyter(*options):
    """Yields its address and its token."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    token, home = secrets.token_hex(), os.getcwd()
    argv = ["jupyter-lab", "--no-browser", "--ip=127.0.0.1", f"--port={port}", f"--ServerApp.base_url={PREFIX}"]
    argv += [*OFFLINE, *options]
    env = os.environ | {"JUPYTER_TOKEN": token, "HOME": home}
    turn_off_news()
    with open("jupyter.log", "a") as log, subprocess.Popen(argv, env=env, stdout=log, stderr=log) as server:
        try:
            while server.poll() is None and not _listens(port):
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}", token
        finally:
            server.terminate()


def write_settings(plugin, **settings):
    """Write a plugin's settings for a JupyterLab whose home is the working directory."""
    path = Path(f".jupyter/lab/user-settings/{plugin}.jupyterlab-settings")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(settings))


def turn_off_news():
    write_settings("@jupyterlab/apputils-extension/notification", fetchNews="false")


def write_notebook(name, cells):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)), metadata=kernel), name)


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = "/usr/bin/chromium"
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in [*flags.split(), "disable-sync", "window-size=1600,1100", f"user-data-dir={tempfile.mkdtemp()}"]:
        options.add_argument(f"--{flag}")
    return webdriver.Chrome(options, webdriver.ChromeService("/usr/bin/chromedriver"))


class Page:
    """A browser's page. The methods for notebooks need a JupyterLab that has `expose_app_in_browser` set."""

    def __init__(self, browser, log, deadline=60):
        self.browser, self.log = browser, Path(log)
        self.wait = WebDriverWait(browser, deadline, 0.2, [StaleElementReferenceException])
        browser.set_script_timeout(deadline)

    def until(self, condition, what):
        """Wait for a condition. If it does not come, take a picture and print the end of the log."""
        try:
            return self.wait.until(lambda _: condition(), what)
        except Exception:
            self.browser.save_screenshot("failure.png")
            print(self.log.read_text()[-1500:])
            raise

    def shown(self, selector, words=""):
        def look():
            found = self.browser.find_elements(By.CSS_SELECTOR, selector)
            return next((one for one in found if one.is_displayed() and words.lower() in one.text.lower()), None)

        return self.until(look, f"{selector} with {words!r}")

    def wait_for_notebook(self):
        self.shown(".jp-Notebook .jp-Cell")
        self.until(lambda: not self.browser.find_elements(By.ID, "jupyterlab-splash"), "the splash screen to go")

    def in_notebook(self, script):
        opening = "const panel = [...jupyterapp.shell.widgets('main')].find(one => one.sessionContext);"
        opening += "await panel.sessionContext.ready;"
        self.browser.execute_async_script(f"(async () => {{ {opening} {script} }})().then(() => arguments[0]())")

    def run_cell(self, index):
        script = f"jupyterapp.shell.activateById(panel.id); panel.content.activeCellIndex = {index};"
        self.in_notebook(
            script + "const cell = panel.content.activeCell; cell.constructor.execute(cell, panel.sessionContext)"
        )

    def tasks_drawn(self, least):
        """Wait until the task stream has drawn that many calls of `sleep`, and return their number."""
        return self.until(lambda: (count := self.browser.execute_script(RECTANGLES)) >= least and count, "the tasks")


RECTANGLES = """
const sources = [...(window.Bokeh?.documents[0]?.all_models ?? [])].filter(model => model.data?.worker_thread);
return Math.max(0, ...sources.map(source => source.data.key.filter(key => String(key).includes('sleep')).length));
"""
