"""The gateway's use of the database, on threads of its own. A database that is away fails only what needs it."""

import asyncio
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import grpc
import sqlalchemy as sa
import structlog

from baton.config.folders import default_database
from baton.database.engines import cause_of, create_engine, insert_new, parse_url
from baton.database.schema import facts, migrate
from baton.errors import BatonError, unusable

log = structlog.get_logger()

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_THREADS = 4
_TIMEOUT_S = 15
_RETRY_S = 1


class Database:
    def __init__(self, setting: str | None, port: int) -> None:
        self.url = None if setting == "none" else parse_url(setting or default_database(port))
        self.problem = "jobs is none"  # why there is none, if `url` is None
        self.link_secret = b""  # the same for all the gateways
        self._is_open = False
        self._is_away = False
        self._pool = ThreadPoolExecutor(_THREADS, "database")
        if self.url and self.url.drivername == "sqlite":
            self._create_file(Path(self.url.database or ""), is_default=setting is None)
        if self.url:
            self.engine = create_engine(self.url)

    def _create_file(self, path: Path, is_default: bool) -> None:
        """Only its owner may read it, since it holds prompts. With a read-only home, the rest still works."""
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o600)
        except OSError as error:
            self.url, self.problem = None, f"{path} cannot be written ({error.strerror})"
            if not is_default:
                raise unusable(f"jobs: {self.problem}") from None
            log.info("there are no jobs and no usage records; set jobs to a database", cause=self.problem)

    def check_exists(self, wanted: str, field: str = "jobs") -> None:
        if not self.url:
            raise BatonError(
                grpc.StatusCode.FAILED_PRECONDITION, f"{wanted} need a database, and {self.problem}", field
            )

    async def open(self) -> None:
        """Waits until it can be reached, and migrates it."""
        while not self._is_open:
            try:
                self.link_secret = await self._run(_prepare)
                self._is_open = True
            except DatabaseAway:
                await asyncio.sleep(_RETRY_S)

    async def run(
        self,
        work: Callable[Concatenate[sa.Connection, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Runs `work` in one transaction. After `DatabaseAway`, that may or may not have been committed."""
        if not self._is_open:
            self.link_secret, self._is_open = await self._run(_prepare), True
        return await self._run(lambda connection: work(connection, *args, **kwargs))

    async def persist(
        self,
        work: Callable[Concatenate[sa.Connection, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Tries until the database takes it. `work` must do no harm when it is repeated."""
        while True:
            try:
                return await self.run(work, *args, **kwargs)
            except DatabaseAway:
                await asyncio.sleep(_RETRY_S)

    async def _run(self, work: Callable[[sa.Connection], Result]) -> Result:
        def transact() -> Result:
            with self.engine.begin() as connection:
                return work(connection)

        try:
            async with asyncio.timeout(_TIMEOUT_S):
                result = await asyncio.wrap_future(self._pool.submit(transact))
        except (sa.exc.OperationalError, sa.exc.InterfaceError, sa.exc.TimeoutError, TimeoutError) as error:
            cause = "it does not answer" if isinstance(error, TimeoutError) else cause_of(error)
            if not self._is_away:
                log.error("the database is unavailable", cause=cause)
            self._is_away = True
            raise DatabaseAway(is_full="full" in cause.lower() or "no space" in cause.lower()) from None
        if self._is_away:
            log.info("the database is back")
        self._is_away = False
        return result


class DatabaseAway(BatonError):
    """Its cause is only in the log, since that may name hosts and users."""

    def __init__(self, is_full: bool) -> None:
        problem = f"the jobs' database {'has a full disk' if is_full else 'is unavailable'}; try again later"
        super().__init__(grpc.StatusCode.UNAVAILABLE, problem, retry_after=2 * _RETRY_S)


def _prepare(connection: sa.Connection) -> bytes:
    migrate(connection)
    connection.execute(insert_new(connection, facts).values(name="link secret", value=secrets.token_hex(32)))
    return connection.scalars(sa.select(facts.c.value).where(facts.c.name == "link secret")).one().encode()
