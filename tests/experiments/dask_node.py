"""A scheduler, or with its address a worker, that listens on one loopback port only. Prints its address."""

import asyncio
import sys

from distributed import Scheduler, Worker


async def serve(scheduler=None):
    local = {"host": "127.0.0.1", "port": 0, "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    node = Worker(scheduler, nthreads=1, memory_limit=0, **local) if scheduler else Scheduler(**local)
    async with node:
        node.http_server.stop()  # Dask serves health checks even without a dashboard.
        print(node.address, flush=True)
        await node.finished()


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
