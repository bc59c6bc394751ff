"""A graph of many small tasks, which only the scheduler's and the workers' own speed limit."""

import resource
import time


def _usage():
    return time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(client, count):
    graph = {("abs", number): (abs, number) for number in range(count)}
    graph |= {
        ("sum", first): (sum, [("abs", one) for one in range(first, first + 100)]) for first in range(0, count, 100)
    }
    sums = [("sum", first) for first in range(0, count, 100)]
    (before, _), began = client.run_on_scheduler(_usage), time.perf_counter()
    assert sum(client.get(graph, sums)) == sum(range(count))
    seconds = time.perf_counter() - began
    after, memory = client.run_on_scheduler(_usage)
    return {"seconds": seconds, "cpu": after - before, "memory": memory}
