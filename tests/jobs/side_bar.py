"""In JupyterLab: a cluster from Dask's side bar, its task stream, a kernel restart, and the job's cancellation."""

import json
import re
import subprocess

from selenium.webdriver.common.by import By
from serving import PREFIX, Page, chromium, jupyter, write_notebook

CELLS = [
    'import daskslurm\n\ncluster = daskslurm.Cluster(name="ocean", shutdown_on_close=False)\n'
    "client = cluster.get_client()\ncluster",
    "import time\n\nnaps = client.map(time.sleep, [0.1] * 60, pure=False)\n"
    'client.publish_dataset(naps=naps)\nprint(len(client.gather(naps)), "done")',
    'print(len(client.get_dataset("naps")), "kept")',
]
write_notebook("ocean.ipynb", CELLS)

with jupyter("--LabApp.expose_app_in_browser=True") as (server, token), chromium() as browser:
    page = Page(browser, "jupyter.log")
    wait, shown, in_notebook, run_cell = page.wait, page.shown, page.in_notebook, page.run_cell

    def tasks_drawn():
        browser.switch_to.frame(shown(".jp-IFrame iframe"))
        try:
            return page.tasks_drawn(60)
        finally:
            browser.switch_to.default_content()

    browser.get(f"{server}{PREFIX}lab/tree/ocean.ipynb?token={token}")
    page.wait_for_notebook()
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
