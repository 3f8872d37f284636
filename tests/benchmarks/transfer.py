"""A 1 GiB tensor between two processes, against the same bytes in bare gRPC messages with no protobuf."""

import asyncio
import json
import random
import subprocess
import sys
import time

import grpc
import numpy as np
import torch

from baton.rpc import tensors
from baton.rpc.channels import CHANNEL_OPTIONS
from baton_services.transfer import wire
from baton_services.transfer.tensors import from_raw, to_raw
from tests.benchmarks.common import Row, peak_memory

SIZE = 1 << 30


async def send():
    before = peak_memory()
    tensor = torch.ones(SIZE // 2, dtype=torch.bfloat16)

    async def as_tensor(request, context):
        for response in wire.messages(wire.NamedTensor("kv", 0, 0, to_raw(tensor))):
            await context.write(wire.serialize(response))

    async def as_bytes(request, context):
        data = tensor.view(torch.uint8).numpy()
        for start in range(0, SIZE, tensors.CHUNK_BYTES):
            await context.write(data[start : start + tensors.CHUNK_BYTES].tobytes())

    handlers = {handler.__name__: grpc.unary_stream_rpc_method_handler(handler) for handler in (as_tensor, as_bytes)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Transfer", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(port, flush=True)
    await asyncio.to_thread(sys.stdin.read)
    print(peak_memory() - before, flush=True)
    await server.stop(None)


def receive(port):
    before = peak_memory()

    async def as_tensor():
        reader = wire.TensorReader(SIZE)
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", CHANNEL_OPTIONS) as channel:
            async for message in channel.unary_stream("/Transfer/as_tensor")(b""):
                state = reader.feed(wire.parse(message))
        assert from_raw(state.tensor)[-1] == 1

    async def as_bytes():
        data, filled = np.empty(SIZE, np.uint8), 0
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", CHANNEL_OPTIONS) as channel:
            async for message in channel.unary_stream("/Transfer/as_bytes")(b""):
                data[filled : filled + len(message)] = np.frombuffer(message, np.uint8)
                filled += len(message)
        assert filled == SIZE

    # A virtual machine may hand freed memory back every few seconds, and a pass that must fetch it again takes up to
    # five times as long. Strict turns can fall in step with that, so the order is shuffled and the fastest counts.
    times = {as_tensor: [], as_bytes: []}
    with asyncio.Runner() as runner:
        for way in random.Random(0).sample([*times] * 12, 24):
            started = time.perf_counter()
            runner.run(way())
            times[way].append(time.perf_counter() - started)
    print(json.dumps([*map(min, times.values()), peak_memory() - before]))


def measure():
    command = [sys.executable, "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as sender:
        tensor_s, bytes_s, received = json.loads(subprocess.check_output([*command, sender.stdout.readline().strip()]))
        sent = int(sender.communicate()[0])
    yield Row(
        "Tensor rate / bare gRPC bytes",
        bytes_s / tensor_s,
        f"{1 / tensor_s:.2f} against {1 / bytes_s:.2f} GiB/s",
        at_least=0.8,
    )
    for side, peak in (("sender", sent), ("receiver", received)):
        yield Row(
            f"Peak memory / 1 GiB payload, {side}",
            peak / SIZE,
            f"{peak / 2**20:.0f} MiB above the imports",
            at_most=1.3,
        )


if __name__ == "__main__":
    receive(sys.argv[1]) if sys.argv[1:] else asyncio.run(send())
