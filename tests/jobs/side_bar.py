"""In JupyterLab: a cluster from Dask's side bar, its task stream, a kernel restart, and the job's cancellation."""

import json
import re
import subprocess
from pathlib import Path

import nbformat
from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait
from serving import PREFIX, RECTANGLES, chromium, jupyter

CELLS = [
    'import daskslurm\n\ncluster = daskslurm.Cluster(name="ocean", shutdown_on_close=False)\n'
    "client = cluster.get_client()\ncluster",
    "import time\n\nnaps = client.map(time.sleep, [0.1] * 60, pure=False)\n"
    'client.publish_dataset(naps=naps)\nprint(len(client.gather(naps)), "done")',
    'print(len(client.get_dataset("naps")), "kept")',
]
kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)), metadata=kernel)
nbformat.write(notebook, "ocean.ipynb")

with jupyter("--LabApp.expose_app_in_browser=True") as (server, token), chromium() as browser:
    wait = WebDriverWait(browser, 60, 0.2, [StaleElementReferenceException])

    def shown(selector, words=""):
        def look(_):
            found = browser.find_elements(By.CSS_SELECTOR, selector)
            return next((one for one in found if one.is_displayed() and words.lower() in one.text.lower()), None)

        try:
            return wait.until(look, f"{selector} with {words!r}")
        except Exception:
            browser.save_screenshot("failure.png")
            print(Path("jupyter.log").read_text()[-1500:])
            raise

    def in_notebook(script):
        opening = "const panel = [...jupyterapp.shell.widgets('main')].find(one => one.sessionContext);"
        opening += "await panel.sessionContext.ready;"
        browser.execute_async_script(f"(async () => {{ {opening} {script} }})().then(() => arguments[0]())")

    def run_cell(index):
        script = f"jupyterapp.shell.activateById(panel.id); panel.content.activeCellIndex = {index};"
        in_notebook(
            script + "const cell = panel.content.activeCell; cell.constructor.execute(cell, panel.sessionContext)"
        )

    def tasks_drawn():
        browser.switch_to.frame(shown(".jp-IFrame iframe"))
        try:
            return wait.until(lambda _: (count := browser.execute_script(RECTANGLES)) >= 60 and count, "the tasks")
        finally:
            browser.switch_to.default_content()

    browser.get(f"{server}{PREFIX}lab/tree/ocean.ipynb?token={token}")
    shown(".jp-Notebook .jp-Cell")
    wait.until(lambda _: not browser.find_elements(By.ID, "jupyterlab-splash"))
    shown("[data-id=dask-dashboard-launcher]").click()
    shown("[data-command='dask:launch-cluster']").click()
    listed = shown(".dask-ClusterListingItem", "Number of Workers: 2")
    listed.find_element(By.CLASS_NAME, "dask-ClusterListingItem-title").click()
    shown(".dask-DashboardListing-item button:enabled", "Task Stream")
    pane = {"route": "/individual-task-stream", "label": "Task Stream", "key": "Task Stream"}
    browser.execute_script(
        "jupyterapp.commands.execute('dask:launch-dashboard', {item: arguments[0], options: {mode: 'split-right'}})",
        pane,
    )
    run_cell(0)
    job = re.search(r"Job: (\d+)", shown(".jp-OutputArea .jupyter-widgets", "2 workers on 2 nodes").text)[1]
    run_cell(1)
    shown(".jp-OutputArea", "60 done")
    tasks = tasks_drawn()

    in_notebook("await panel.sessionContext.restartKernel()")
    run_cell(0)
    run_cell(2)
    shown(".jp-OutputArea", "60 kept")
    in_notebook("await panel.content.scrollToItem(0, 'start')")
    browser.execute_script("arguments[0].scrollIntoView(false)", shown(".dask-ClusterListingItem"))
    browser.save_screenshot("jupyterlab.png")

    # The magnifying glass asks the kernel, whose own port on localhost then serves the panes.
    pane_address = shown(".jp-IFrame iframe").get_attribute("src")
    setting = f"import dask; dask.config.set({{'distributed.dashboard.link': '{PREFIX}proxy/{{port}}/status'}})"
    in_notebook(f"await panel.sessionContext.session.kernel.requestExecute({{code: `{setting}`, silent: true}}).done")
    shown(".dask-URLInput .jp-ToolbarButtonComponent, .dask-URLInput button").click()
    wait.until(lambda _: shown(".jp-IFrame iframe").get_attribute("src") != pane_address, "the kernel's link")
    tasks_drawn()

    jobs = subprocess.check_output(["squeue", "--me", "-ho", "%i"], text=True).split()
    in_notebook("await panel.content.scrollToItem(2, 'start')")
    subprocess.run(["scancel", job], check=True)
    told = shown(".jp-OutputArea-output", "was cancelled").text
    in_notebook("await panel.content.scrollToItem(0, 'start')")
    shown(".jp-OutputArea .jupyter-widgets", "closed")
    shown(".dask-ClusterListingItem", "Number of Workers: 0")
    browser.save_screenshot("ended.png")
    shown(".dask-ClusterListingItem-stop").click()
    wait.until(lambda _: not browser.find_elements(By.CLASS_NAME, "dask-ClusterListingItem"))
    print("FOUND", json.dumps({"job": job, "jobs": jobs, "tasks": tasks, "told": told}))
