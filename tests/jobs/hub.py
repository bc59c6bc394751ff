"""Under JupyterHub and batchspawner: a cluster's widget, its link to the dashboard, and its two buttons.

The only argument is the path of configurable-http-proxy.
"""

import json
import re
import secrets
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from serving import OFFLINE, PREFIX, Page, chromium, turn_off_news, write_notebook, write_settings

PORT = 8000  # The login host has a network of its own, so the hub's usual ports are free.
PASSWORD = secrets.token_hex()
WIDGET = ".jp-OutputArea .jupyter-widgets"
CELLS = [
    'import daskslurm\n\ncluster = daskslurm.Cluster(nodes=1, time="0:30:00", idle_after="5s")\n'
    "client = cluster.get_client()\ncluster",
    'import time\n\nprint(len(client.gather(client.map(time.sleep, [0.1] * 60, pure=False))), "done")',
    "naps = client.map(time.sleep, [1] * 1000, pure=False)",
]
CONFIG = {
    # The server's job calls the hub from a node, so the hub's API listens on the lab's network.
    "JupyterHub": {"ip": "127.0.0.1", "port": PORT, "hub_ip": "login", "log_level": "DEBUG"},
    "Authenticator": {"allowed_users": ["owner"]},
    "SharedPasswordAuthenticator": {"user_password": PASSWORD},
    "ConfigurableHTTPProxy": {
        "command": ["sh", "-c", 'exec "$0" "$@" >proxy.log 2>&1', sys.argv[1]],
        "log_level": "debug",
    },
    "SlurmSpawner": {
        "exec_prefix": "",  # The hub runs as its only user, so it needs no sudo.
        # The server has a node to itself, so that the scheduler is on another.
        "req_options": f"--exclusive --chdir={Path.cwd()} --output=server-%j.log",
        "req_prologue": "export HOME=$PWD",
        "req_memory": "2G",
        "env_keep": ["PATH", "LANG", "SLURM_CONF", "DASKSLURM_HOME"],
        "args": [*OFFLINE, "--LabApp.expose_app_in_browser=True", "--ServerApp.log_level=DEBUG"],
        "default_url": "/lab/tree/hub.ipynb",
        "http_timeout": 120,
    },
}


@contextmanager
def jupyterhub():
    # The hub has the route by which a job reports its port only if the config file imports batchspawner.
    config = f"import batchspawner, traitlets\nc.merge(traitlets.config.Config({CONFIG}))"
    Path("jupyterhub_config.py").write_text(config)
    argv = ["jupyterhub", "--JupyterHub.authenticator_class=shared-password"]
    argv += ["--JupyterHub.spawner_class=batchspawner.SlurmSpawner"]
    with open("hub.log", "w") as log:
        hub = subprocess.Popen(argv, stdout=log, stderr=log)
    try:
        yield
    finally:
        hub.terminate()  # The hub then cancels the server's job and stops the proxy.
        hub.wait(60)


def output_of(*argv):
    return subprocess.check_output(argv, text=True, timeout=60)


def open_tab(title):
    page.shown(f"{WIDGET} .lm-TabBar-tab", title).click()


def press(button, section, **numbers):
    """Fill in a section of the widget's Scaling tab, and press its button."""
    open_tab("Scaling")
    page.shown(f"{WIDGET} .jupyter-widget-Collapse-header", section).click()
    for label, number in numbers.items():
        field = page.shown(f"{WIDGET} .widget-text", label).find_element(By.TAG_NAME, "input")
        field.send_keys(Keys.CONTROL, "a", Keys.NULL, str(number), Keys.TAB)
    page.shown(f"{WIDGET} button", button).click()


def size_at(count):
    """Wait for that many workers in the widget and as many running jobs. Return the size that was asked for."""

    def size():
        status = json.loads(output_of("daskslurm", "status", "--json", seen["job"]))
        return sum(one["state"] == "running" for one in status["jobs"]) == count and status["groups"][0]["size"]

    open_tab("Status")
    page.shown(WIDGET, f"Size: {count} worker")
    return page.until(size, f"{count} running jobs")


write_notebook("hub.ipynb", CELLS)
turn_off_news()
write_settings("@jupyter-widgets/jupyterlab-manager/plugin", saveState=True)

with jupyterhub(), chromium() as browser:
    page, seen = Page(browser, "hub.log", deadline=120), {}
    page.until(lambda: "JupyterHub is now running" in page.log.read_text(), "the hub to start")
    browser.get(f"http://127.0.0.1:{PORT}/")
    page.shown("#username_input").send_keys("owner")
    page.shown("#password_input").send_keys(PASSWORD, Keys.ENTER)
    page.wait_for_notebook()
    seen["server"] = output_of("squeue", "--name=spawner-jupyterhub", "-ho", "%i").strip()

    page.run_cell(0)
    seen["job"] = re.search(r"Job: (\d+)", page.shown(WIDGET, "Size: 1 worker").text)[1]

    notebook = browser.current_window_handle
    # The widget replaces its link whenever it updates, so the click may have to be tried again.
    page.until(lambda: page.shown(f"{WIDGET} a", f"{PREFIX}proxy/").click() is None, "a click on the link")
    dashboard = page.until(lambda: set(browser.window_handles) - {notebook}, "the dashboard's tab").pop()
    browser.switch_to.window(dashboard)
    page.until(lambda: browser.execute_script("return window.Bokeh?.documents.length"), "the dashboard's plots")
    # The tasks run after the page has loaded, so only its websocket can bring them.
    browser.switch_to.window(notebook)
    page.run_cell(1)
    page.shown(".jp-OutputArea", "60 done")
    browser.switch_to.window(dashboard)
    seen["tasks"], seen["url"] = page.tasks_drawn(60), browser.current_url
    browser.save_screenshot("hub-dashboard.png")
    browser.close()
    browser.switch_to.window(notebook)

    press("Scale", "Manual Scaling", Workers=2)
    seen["scaled"] = size_at(2)

    press("Adapt", "Adaptive Scaling", Minimum=1, Maximum=3)
    page.shown(WIDGET, "Scaling mode: Adaptive")
    # The further job is idle and leaves. Work then brings two more.
    seen["idle"] = size_at(1)
    page.run_cell(2)
    seen["busy"] = size_at(3)
    browser.save_screenshot("hub-notebook.png")

    page.in_notebook("await panel.context.save()")
print("FOUND", json.dumps(seen))
