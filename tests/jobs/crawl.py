"""Follows every link of a dashboard, from a page of it, and prints the status of each."""

import html
import http.cookiejar
import json
import re
import time
import urllib.error
import urllib.request
from urllib.parse import urljoin

import distributed


def keep_busy(client):
    """So that there are tasks, call stacks and an exception to link to."""
    failed = client.submit(int, "x")
    distributed.wait(failed)
    held = [failed, client.submit(time.sleep, 100, key="a+b c"), client.submit(abs, 1, key=("x", 1))]
    while not client.call_stack():
        time.sleep(0.1)
    return held


def opener(headers):
    made = urllib.request.build_opener(urllib.request.HTTPCookieProcessor(http.cookiejar.CookieJar()))
    made.addheaders = [("Accept", "text/html"), *headers]
    return made


def crawl(link, headers=()):
    browser = opener(headers)
    root = link.rpartition("/")[0] + "/"
    with browser.open(link, timeout=60), browser.open(root + "individual-plots.json", timeout=60) as plots:
        waiting = [link, root, *(root + route.lstrip("/") for route in json.load(plots).values())]
    statuses = {}
    while waiting:
        if (url := waiting.pop()) in statuses:
            continue
        try:
            with browser.open(url, timeout=60) as page:
                statuses[url] = page.status
                content = page.read().decode() if "html" in page.headers["Content-Type"] else ""
                targets = [
                    urljoin(page.url, html.unescape(one)) for one in re.findall(r'(?:href|src)="([^"]+)', content)
                ]
        except urllib.error.HTTPError as error:
            statuses[url], targets = error.code, []
        waiting += [target for target in targets if target.startswith(urljoin(link, "/"))]
    return {url.removeprefix(root): status for url, status in statuses.items()}
