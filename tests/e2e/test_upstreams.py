"""An AR stage with an upstream. The one worker stands for both stages."""

import grpc

from baton.config.checkpoint import Checkpoint
from baton.v1 import stage_pb2 as pb
from baton.v1.stage_pb2_grpc import StageServiceStub


def test_an_ar_stage_continues_its_upstreams_tokens(client, endless):
    [address] = [replica.address for replica in client.models()[0].replicas if replica.stage == "ar"]

    def plan(stage, ids, **work):
        script = [pb.Instruction(sample=pb.Sample())]
        writing = pb.ArWork(prompt=pb.Prompt(ids=ids), script=script, max_tokens=5, **work)
        return pb.RunRequest(stage=stage, fingerprint=Checkpoint(str(endless)).fingerprint, ar=writing)

    def tokens_by_stage(request):
        written = {}
        with grpc.insecure_channel(address) as channel:
            for event in StageServiceStub(channel).Run(request):
                if event.HasField("tokens"):
                    written.setdefault(event.tokens.stage, []).extend(event.tokens.ids)
        return written

    chained, first = plan("second", [7, 8]), plan("first", [1, 2, 3], send=["token_ids"])
    chained.upstream.CopyFrom(pb.Upstream(address=address, plan=first, tensors=["token_ids"]))
    written = tokens_by_stage(chained)
    assert written["first"] == tokens_by_stage(plan("first", [1, 2, 3]))["first"]
    assert written["second"] == tokens_by_stage(plan("second", [7, 8, *written["first"]]))["second"]
    assert written["second"] != tokens_by_stage(plan("second", [7, 8]))["second"]
