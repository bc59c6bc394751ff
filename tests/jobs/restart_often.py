"""Has a task kill the one worker N times, and counts the open files of the nannies' process and the fork server."""

import json
import os
import sys

import psutil
from distributed import Client, KilledWorker

client = Client()


def count_files():
    return [psutil.Process().num_fds(), psutil.Process().parent().num_fds()]


def restart(times):
    for _ in range(times):
        try:
            client.submit(os._exit, 1, pure=False).result()
        except KilledWorker:
            assert client.submit(sum, [1, 2], pure=False).result() == 3
    return client.run(count_files, nanny=True).popitem()[1]


print("FOUND", json.dumps([restart(5), restart(int(sys.argv[1]))]))
