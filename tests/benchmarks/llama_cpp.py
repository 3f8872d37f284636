"""llama.cpp's server on a float32 copy of a Llama checkpoint, at its defaults unless it is given flags."""

import json
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import gguf

from tests.support.cases import ROOT
from tests.support.processes import free_port, wait_for

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_MOST_STREAMS = 64


def convert(model, dtype="float32"):
    """Writes the model's file. Its vocabulary is a placeholder, since the benchmark sends token ids."""
    path = ROOT / f"build/smol-{dtype}.gguf"
    path.parent.mkdir(exist_ok=True)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([f"t{number}" for number in range(config.vocab_size)])
    writer.add_token_merges(["t 0"])
    writer.add_eos_token_id(config.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp turns neighbouring channels, not halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        values = weight.detach().numpy().astype(dtype if weight.ndim > 1 else "float32")
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@contextmanager
def server(program, path, *flags):
    """Gives a function from (ids, max_tokens) pairs to their greedy tokens, all asked for at once."""
    port = free_port()
    command = [program, "-m", path, "--port", str(port), *flags]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT)

    def ready():
        assert process.poll() is None, "llama-server exited"
        with suppress(OSError), _DIRECT.open(f"http://127.0.0.1:{port}/health"):
            return True

    def complete(request):
        body = {"prompt": request[0], "n_predict": request[1], "temperature": 0, "cache_prompt": False}
        content = json.dumps(body | {"return_tokens": True}).encode()
        with _DIRECT.open(f"http://127.0.0.1:{port}/completion", content) as response:
            return json.load(response)["tokens"]

    try:
        wait_for(ready)
        with ThreadPoolExecutor(_MOST_STREAMS) as pool:
            yield lambda requests: list(pool.map(complete, requests))
    finally:
        process.terminate()
        process.wait()
