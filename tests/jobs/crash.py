"""Some tasks crash their worker, and this script copes."""

import ctypes

from distributed import Client, KilledWorker


def work(number):
    return ctypes.string_at(0) if number % 7 == 3 else number


client, results = Client(), []
for number in range(20):
    try:
        results.append(client.submit(work, number, key=f"work-{number}").result())
    except KilledWorker:
        results.append(None)
print("killed:", [number for number, result in enumerate(results) if result is None])
