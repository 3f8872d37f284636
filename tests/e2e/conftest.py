import pytest

from baton import Client
from tests.support.processes import running
from tests.support.random_model import write_random_checkpoint


@pytest.fixture(scope="session")
def endless(tmp_path_factory):
    """A quick model whose greedy caption goes on until `max_tokens`."""
    folder = tmp_path_factory.mktemp("models") / "endless"
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    experts = {"num_experts": 4, "moe_topk": 2, "num_shared_expert": 2, "moe_intermediate_size": [24, 16]}
    rest = {"vocab_size": 640, "attention_head_dim": 8, "max_position_embeddings": 50_000, "patch_embed_hidden_dim": 32}
    write_random_checkpoint(folder, 256, **sizes, **experts, **rest)
    return folder


@pytest.fixture(scope="session")
def stack(endless):
    with running("serve", endless, "--dtype", "float32", "--log-level", "debug") as served:
        yield served


@pytest.fixture
def client(stack):
    with Client(stack.address) as connected:
        yield connected
