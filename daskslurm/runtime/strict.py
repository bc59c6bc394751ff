"""Preloads that fail the start when they fail. Dask only logs that, and runs the job without them."""

from collections.abc import Iterable

from distributed.preloading import Preload, PreloadManager


class StrictPreloads(PreloadManager):
    def __init__(self, lenient: Iterable[Preload]) -> None:
        super().__init__(list(lenient))

    async def start(self) -> None:
        for preload in self:
            await preload.start()
