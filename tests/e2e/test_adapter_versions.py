"""Two versions of one adapter, as during a rolling update. One is the other's negative, which a sum of bits misses."""

from contextlib import ExitStack

import grpc
import pytest
import torch
from safetensors.torch import save_file

from baton import Client
from baton.v1.stage_pb2 import DitWork, InfoRequest, RunRequest
from baton.v1.stage_pb2_grpc import StageServiceStub
from baton_services.stages.prompt import select_loras
from tests.support.processes import running, wait_for

LAYER = "transformer.transformer_blocks.0.attn.to_q"


def test_one_version_serves_a_whole_request(pipelines, tmp_path):
    folder = pipelines("qwen_image")[1]
    down, up = torch.randn(4, 32), torch.randn(32, 4)
    for name, sign in (("old", 1), ("new", -1)):
        factors = {f"{LAYER}.lora_A.weight": down, f"{LAYER}.lora_B.weight": sign * up}
        save_file(factors, tmp_path / f"{name}.safetensors")
    with ExitStack() as stack:
        encoder, dit = (
            stack.enter_context(running("worker", kind, folder, f"--adapter=ink={tmp_path / name}.safetensors"))
            for kind, name in (("encoder", "old"), ("dit", "new"))
        )
        workers = f"--worker=encoder={encoder.address}", f"--worker=dit={dit.address}"
        client = stack.enter_context(Client(stack.enter_context(running("gateway", folder, *workers)).address))
        wait_for(lambda: any("different weights" in replica.problem for replica in client.models()[0].replicas))
        assert not client.models()[0].ready

        stubs = [StageServiceStub(stack.enter_context(grpc.insecure_channel(own.address))) for own in (encoder, dit)]
        old, new = (stub.Info(InfoRequest()) for stub in stubs)
        plan = RunRequest(
            fingerprint=new.fingerprint, dit=DitWork(), adapters={"ink": 1}, adapter_versions=old.adapters
        )
        with pytest.raises(grpc.RpcError, match="does not have the version of adapter"):
            list(stubs[1].Run(plan))

    versions = {"old": old.adapters["ink"], "new": new.adapters["ink"]}
    assert len({select_loras({name: 1.0}, versions).identity for name in versions}) == 2  # side by side in one cache
    stored = {"old": versions["old"].partition("-")[0]}
    assert select_loras({"old": 1.0}, {"old": versions["old"]}) == select_loras({"old": 1.0}, stored)
