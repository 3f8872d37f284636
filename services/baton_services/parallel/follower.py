"""The process of a rank other than 0. It has no port."""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor

from baton.errors import BatonError
from baton.process import Report
from baton.settings import WorkerSettings
from baton_services.loading import load_rank
from baton_services.parallel.group import Group
from baton_services.parallel.team import Team


class Follower:
    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._team = Team(settings)

    async def serve(self, report: Report) -> None:
        following = asyncio.get_running_loop().run_in_executor(ThreadPoolExecutor(1, "engine"), self._follow)
        try:
            await asyncio.gather(following, self._team.ended)
        except BatonError:
            if not self._team.leaving:
                raise

    async def drain(self) -> None:
        """The leader drains, and needs this rank until it is done."""
        self._team.leaving = True
        await asyncio.sleep(math.inf)

    def _follow(self) -> None:
        ranks = load_rank(self._settings, self._team).build.ranks
        assert isinstance(ranks, Group)
        ranks.follow()
