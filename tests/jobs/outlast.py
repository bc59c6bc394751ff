"""Works and prints until a file named `release` appears. Its data is scattered, so no restart can bring it back."""

import os
import time

from distributed import Client

import daskslurm


def talk():
    print("x" * 5000)


client = Client()
before, kept, warned = client.run(os.getpid), client.scatter(list(range(100))), False
print("holding")
while not os.path.exists("release"):
    client.gather([client.submit(talk, workers=[worker], pure=False) for worker in before])
    if daskslurm.ending() and not warned:
        warned = True
        open("warned", "w").close()
    time.sleep(0.2)
intact = client.submit(sum, kept).result() == 4950 and client.run(os.getpid) == before
open("done", "w").close()
print("intact:", intact)
