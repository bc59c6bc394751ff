"""Opens the test cluster's dashboard in headless Chromium, by the links of the job log, a client and `status`."""

import json
import re
import subprocess
import sys
import time

from bokeh.util.token import get_token_payload
from selenium.webdriver.support.wait import WebDriverWait
from serving import RECTANGLES, chromium

import daskslurm

link = json.loads(subprocess.check_output(["daskslurm", "status", "--json", sys.argv[1]]))["dashboard_link"]
with daskslurm.connect(sys.argv[1]) as client, chromium() as browser:
    browser.get(link.partition("?")[0])
    status = browser.execute_script("return performance.getEntriesByType('navigation')[0].responseStatus")
    seen = {"without": status, "refusal": browser.page_source, "tasks": [], "sessions": []}

    def drawn(_):
        client.gather(client.map(time.sleep, [0.01] * 4, pure=False))
        return browser.execute_script(RECTANGLES)

    for one in (client.dashboard_link, link):
        browser.get(one)
        seen["tasks"].append(WebDriverWait(browser, 60).until(drawn))
        seen["sessions"].append(get_token_payload(re.search(r'"token":"([^"]+)', browser.page_source)[1]))
    print("FOUND", json.dumps(seen | {"url": browser.current_url}))
