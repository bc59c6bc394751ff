"""Opens the test cluster's dashboard in headless Chromium, without its token and then with it."""

import json
import sys
import tempfile
import time

from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

import daskslurm

RECTANGLES = """
const sources = [...(window.Bokeh?.documents[0]?.all_models ?? [])].filter(model => model.data?.worker_thread);
return Math.max(0, ...sources.map(source => source.data.key.filter(key => String(key).includes('sleep')).length));
"""

options = webdriver.ChromeOptions()
options.binary_location = "/usr/bin/chromium"
flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
for flag in [*flags.split(), "disable-sync", f"user-data-dir={tempfile.mkdtemp()}"]:
    options.add_argument(f"--{flag}")

with (
    daskslurm.connect(sys.argv[1]) as client,
    webdriver.Chrome(options, webdriver.ChromeService("/usr/bin/chromedriver")) as browser,
):
    browser.get(client.dashboard_link.partition("?")[0])
    status = browser.execute_script("return performance.getEntriesByType('navigation')[0].responseStatus")
    browser.get(client.dashboard_link)

    def drawn(_):
        client.gather(client.map(time.sleep, [0.01] * 4, pure=False))
        return browser.execute_script(RECTANGLES)

    tasks = WebDriverWait(browser, 60).until(drawn)
    print("FOUND", json.dumps({"without": status, "tasks": tasks, "url": browser.current_url}))
