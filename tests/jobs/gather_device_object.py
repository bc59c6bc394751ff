"""An object with a device and a host serialiser shows, without a GPU, which of them a path used."""

from distributed.protocol import dask_deserialize, dask_serialize
from distributed.protocol.cuda import cuda_deserialize, cuda_serialize


class Marked:
    def __init__(self, path="made"):
        self.path = path


for path, (serialize, deserialize) in {
    "device": (cuda_serialize, cuda_deserialize),
    "host": (dask_serialize, dask_deserialize),
}.items():
    serialize.register(Marked)(lambda _, path=path: ({"path": path}, [b"x"]))
    deserialize.register(Marked)(lambda header, _: Marked(header["path"]))


def main():
    from distributed import Client

    with Client() as client:
        first, second = list(client.nthreads())[:2]
        client.run(lambda: Marked and None)
        made = client.submit(Marked, workers=[first])
        print("between workers:", client.submit(getattr, made, "path", workers=[second]).result())
        print("gathered:", client.submit(Marked, "again", workers=[first]).result().path)
