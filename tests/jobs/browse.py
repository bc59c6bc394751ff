"""Opens the test cluster's dashboard in headless Chromium, without its token and then with it."""

import json
import sys
import time

from selenium.webdriver.support.wait import WebDriverWait
from serving import RECTANGLES, chromium

import daskslurm

with daskslurm.connect(sys.argv[1]) as client, chromium() as browser:
    browser.get(client.dashboard_link.partition("?")[0])
    status = browser.execute_script("return performance.getEntriesByType('navigation')[0].responseStatus")
    browser.get(client.dashboard_link)

    def drawn(_):
        client.gather(client.map(time.sleep, [0.01] * 4, pure=False))
        return browser.execute_script(RECTANGLES)

    tasks = WebDriverWait(browser, 60).until(drawn)
    print("FOUND", json.dumps({"without": status, "tasks": tasks, "url": browser.current_url}))
