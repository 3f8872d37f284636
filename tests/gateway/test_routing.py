"""The gateway's memory of replicas and of requests that it gave up. Nothing calls the addresses."""

import asyncio
import threading

from baton.config.settings import GatewaySettings
from baton.config.topology import Stage
from baton.errors import StageFailure, unavailable
from baton.rpc.stage_calls import Cluster, Peer
from baton.v1.gateway_pb2 import GenerateRequest
from baton.v1.stage_pb2 import InfoResponse
from baton_gateway.routing import quarantine
from baton_gateway.routing.pool import Pool
from tests.support.cases import raises

SETTINGS = GatewaySettings(version=1, models={"a": {}})


def test_a_pool_keeps_its_last_infos_though_nothing_read_them(monkeypatch):
    async def info(self, stage, seconds):
        return InfoResponse(context_tokens=7)

    async def main():
        pool = Pool(Stage(id="ar", kind="ar"), ("127.0.0.1:1",), Cluster(SETTINGS), mesh=False)
        [replica] = pool.replicas
        await replica.poll(lambda replica, info: None, 1)
        replica.failed(StageFailure(unavailable("gone"), "ar", lost=True))
        assert not pool.ready
        assert [info.context_tokens for info in pool.infos] == [7]

    monkeypatch.setattr(Peer, "info", info)
    asyncio.run(main())


def test_the_quarantine_hashes_off_the_loop_and_drops_its_oldest_request(monkeypatch):
    threads = set()
    real = quarantine._request_hash

    def request_hash(message):
        threads.add(threading.current_thread())
        return real(message)

    async def main():
        held = quarantine.Quarantine()
        for prompt in "abc":
            assert await held.record(GenerateRequest(prompt=prompt), 2)
        await held.check(GenerateRequest(prompt="a"))
        for prompt in "bc":
            with raises("ABORTED", "refused for 300 s"):
                await held.check(GenerateRequest(prompt=prompt, request_id="again"))

    monkeypatch.setattr(quarantine, "_request_hash", request_hash)
    monkeypatch.setattr(quarantine, "_MAX_REMEMBERED", 2)
    asyncio.run(main())
    assert threading.current_thread() not in threads
