"""Run a simulation for every combination of parameters, and save a table. Run again, it does only what is left."""

import itertools
import sys

import numpy as np
import pandas as pd
from distributed import Client

from daskslurm import resume


def simulate(rate, seed):
    """Return the size of a population after 50 generations."""
    random, size = np.random.default_rng(seed), 1000
    for _ in range(50):
        size = random.poisson(rate * size)
    return size


table = pd.DataFrame(itertools.product([0.98, 1.0, 1.02], range(20)), columns=["rate", "seed"])

with Client():
    table["size"] = resume.map(simulate, table["rate"], table["seed"], store=f"{sys.argv[1]}.store")

table.to_csv(sys.argv[1], index=False)
print(f"{len(table)} cases are done")
