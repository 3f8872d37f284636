"""The process of a rank other than 0. It has no port."""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor

from baton.config.settings import WorkerSettings
from baton.errors import BatonError
from baton.launch.process import Report
from baton_services.parallel.group import Group
from baton_services.parallel.processes import RankProcesses
from baton_services.runtime.loading import load_rank


class Follower:
    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._processes = RankProcesses(settings)

    async def serve(self, report: Report) -> None:
        following = asyncio.get_running_loop().run_in_executor(ThreadPoolExecutor(1, "engine"), self._follow)
        try:
            await asyncio.gather(following, self._processes.ended)
        except BatonError:
            if not self._processes.stopping:
                raise

    async def drain(self) -> None:
        """Asks the leader to drain, and keeps running, since the leader needs this rank until it is done."""
        self._processes.stopping = True
        await asyncio.sleep(math.inf)

    def _follow(self) -> None:
        ranks = load_rank(self._settings, self._processes).build.ranks
        assert isinstance(ranks, Group)
        ranks.follow()
