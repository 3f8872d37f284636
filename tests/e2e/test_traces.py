from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from baton import Client
from tests.support.cases import raises
from tests.support.processes import running

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        for group in request.resource_spans:
            [service] = [pair.value.string_value for pair in group.resource.attributes if pair.key == "service.name"]
            self.spans += [(service, span) for scope in group.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


def test_every_stage_joins_the_callers_trace(endless):
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(2))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}",
        "no_proxy": "*",
    }
    server.start()
    with running("serve", endless, env=env) as served, Client(served.address) as client:
        client.generate("confidential", steps=2, trace_headers={"traceparent": f"00-{TRACE}-{PARENT}-01"})
        client.generate("confidential", steps=2, trace_headers={"traceparent": f"00-{'1' * 32}-{PARENT}-00"})
        with raises("INVALID_ARGUMENT"):
            client.generate("a cat", size="confidential")
    server.stop(None)  # each process has sent its last spans as it stopped

    ours = [(service, span) for service, span in collector.spans if span.trace_id.hex() == TRACE]
    names = {span.span_id.hex(): f"{service} {span.name.split('/')[-1]}" for service, span in ours} | {PARENT: "caller"}
    assert {names[span.span_id.hex()]: names[span.parent_span_id.hex()] for _, span in ours} == {
        "baton-gateway Generate": "caller",
        "baton-gateway prepare": "baton-gateway Generate",
        "baton-dit Run": "baton-gateway Generate",
        **{f"baton-dit {name}": "baton-dit Run" for name in ("admission", "handoff", "queue", "denoise", "decode")},
        "baton-ar Run": "baton-dit Run",
        **{f"baton-ar {name}": "baton-ar Run" for name in ("queue", "write")},
    }
    [whole] = [span for _, span in ours if span.parent_span_id.hex() == PARENT]
    for _, span in ours:
        assert whole.start_time_unix_nano - 10**7 < span.start_time_unix_nano <= span.end_time_unix_nano
        assert span.end_time_unix_nano < whole.end_time_unix_nano + 10**8
    assert [span.status.message for _, span in collector.spans if span.trace_id.hex() != TRACE] == ["INVALID_ARGUMENT"]
    assert "confidential" not in str(collector.spans)
