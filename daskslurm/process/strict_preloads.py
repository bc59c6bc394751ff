"""A preload that fails must fail the start. Dask only logs that, and runs the job without it."""

from collections.abc import Iterable

from distributed.preloading import Preload, PreloadManager


class StrictPreloads(PreloadManager):
    def __init__(self, lenient: Iterable[Preload]) -> None:
        super().__init__(list(lenient))

    async def start(self) -> None:
        for preload in self:
            await preload.start()
