import pytest
import yaml

from baton.cli.stacks import build_stack
from baton.config.settings import ModelSettings, listed_gpus, read_stack
from baton.launch.placement import local_workers
from baton_services.runtime.device import local_devices
from tests.support.cases import CHECKPOINT, ROOT, checkpoint_copy, raises

AR = {"id": "ar", "kind": "ar"}
DIT = {"id": "dit", "kind": "dit", "inputs": ["ar"], "bridge": "ar2diffusion", "final_output": "image"}
VERSION_1 = f"""version: 1
port: 6000
models:
  雪:
    model: {CHECKPOINT}
    stages:
      ar: {{addresses: ["ar.example:50052"]}}
      dit: {{replicas: 2, dtype: float32}}
"""


def stack_file(tmp_path, model):
    (tmp_path / "stack.yaml").write_text(yaml.safe_dump({"version": 1, "models": {"m": model}}))
    return tmp_path / "stack.yaml"


@pytest.mark.parametrize("architecture", ["HunyuanImage3ForCausalMM", "HunyuanImage3ForConditionalGeneration"])
def test_the_pipeline_follows_from_the_architecture(tmp_path, architecture):
    _, pipeline = ModelSettings(model=str(checkpoint_copy(tmp_path, {"architectures": [architecture]}))).open()
    assert (pipeline.name, [stage.kind for stage in pipeline.chain]) == ("hunyuan_image_3_moe", ["ar", "dit"])


def test_an_unknown_architecture_or_pipeline_lists_the_known_ones(tmp_path):
    with raises("FAILED_PRECONDITION", "BertModel.*HunyuanImage3ForCausalMM"):
        ModelSettings(model=str(checkpoint_copy(tmp_path, {"architectures": ["BertModel"]}))).open()
    with raises("NOT_FOUND", "'nope'.*hunyuan_image_3_moe, hunyuan_image3_ar, hunyuan_image3_dit"):
        ModelSettings(model=str(CHECKPOINT), pipeline="nope").open()


@pytest.mark.parametrize(
    ("stages", "problem"),
    [
        ([AR | {"inputs": ["dit"]}, DIT], "cycle: ar -> dit -> ar"),
        ([AR, DIT | {"inputs": ["nope"]}], "unknown source 'nope'"),
        ([AR, DIT | {"bridge": "nope"}], "unknown bridge 'nope'"),
        ([AR], "no final stage"),
        ([AR | {"final_output": "text"}, DIT], "more than one final stage"),
        ([AR | {"final_output": "image"}], "cannot give image"),
        ([AR, AR, DIT], "share an id"),
        ([AR | {"kind": "dit"}, DIT], "runs dit then dit .* runs ar then dit"),
        ([AR, AR | {"id": "spare"}, DIT], "'spare' does not lead to the final stage"),
    ],
)
def test_a_bad_topology_is_named(tmp_path, stages, problem):
    with raises("FAILED_PRECONDITION", problem):
        read_stack(stack_file(tmp_path, {"pipeline": {"name": "mine", "stages": stages}})).models["m"].open()


@pytest.mark.parametrize(
    ("stages", "problem"),
    [
        ({"dit": {"replica": 2}}, "models.m.stages.dit.replica: unknown key"),
        ({"dit": {"dtype": "int4"}}, "dtype.*got 'int4'"),
        ({"dit": {"addresses": ["a:1"], "replicas": 2}}, "replicas would do nothing"),
        ({"vae": {}}, "no stage 'vae'; its stages are ar, dit"),
    ],
)
def test_bad_settings_are_named(tmp_path, stages, problem):
    with raises("FAILED_PRECONDITION", problem):
        read_stack(stack_file(tmp_path, {"model": str(CHECKPOINT), "stages": stages})).models["m"].open()


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r\n")])
def test_a_version_1_file_opens_however_it_was_saved(tmp_path, encoding, line_end):
    (tmp_path / "stack.yaml").write_bytes(VERSION_1.replace("\n", line_end).encode(encoding))
    stack = read_stack(tmp_path / "stack.yaml")
    stages = stack.models["雪"].stages
    assert (stack.port, stages["ar"].addresses, stages["dit"].replicas) == (6000, ("ar.example:50052",), 2)


def test_a_later_version_is_refused(tmp_path):
    (tmp_path / "stack.yaml").write_text("version: 2\nmodels: {m: {}}")
    with raises("FAILED_PRECONDITION", "version.*got 2"):
        read_stack(tmp_path / "stack.yaml")


def test_a_relative_folder_is_found_beside_the_file(tmp_path):
    checkpoint_copy(tmp_path / "weights")
    assert read_stack(stack_file(tmp_path, {"model": "weights"})).models["m"].model == str(tmp_path / "weights")


def test_flags_win_over_the_file_and_leave_remote_stages_alone(tmp_path):
    (tmp_path / "stack.yaml").write_text(VERSION_1)
    stack = build_stack(None, None, tmp_path / "stack.yaml", {"port": 7000}, {"dtype": "bfloat16"}, {})
    stages = stack.models["雪"].stages
    assert (stack.port, stages["dit"].dtype, stages["dit"].replicas) == (7000, "bfloat16", 2)
    assert stages["ar"].addresses == ("ar.example:50052",)


def workers_of(tmp_path, text, server=None, stages=None):
    (tmp_path / "stack.yaml").write_text(f"version: 1\n{text}")
    stack = build_stack(None, None, tmp_path / "stack.yaml", server or {}, stages or {}, {})
    return [worker for _, _, worker in local_workers(stack)]


@pytest.mark.parametrize(
    ("text", "size"), [("2GiB", 2 << 30), ("2147483648", 2 << 30), ("1.5 gib", 3 << 29), ("500MB", 500_000_000)]
)
def test_a_size_is_plain_bytes_or_has_a_unit(tmp_path, text, size):
    assert workers_of(tmp_path, f"cache_size: {text}\nmodels: {{m: {{}}}}")[0].cache_size == size
    assert workers_of(tmp_path, "models: {m: {}}", {"cache_size": text})[0].cache_size == size


@pytest.mark.parametrize(("kind", "each"), [("ram", 300), ("disk", 900)])
def test_the_cache_size_is_the_whole_servers(tmp_path, kind, each):
    models = "models: {a: {stages: {ar: {replicas: 2}}}, b: {pipeline: hunyuan_image3_dit}}"
    workers = workers_of(tmp_path, f"cache_type: {kind}\ncache_size: 900\n{models}")
    assert [worker.cache_size for worker in workers if worker.reads_tokens] == [each] * 3


@pytest.mark.parametrize(
    ("stages", "gpus", "expected"),
    [
        ("ar: {tensor_parallel: 2}, dit: {tensor_parallel: 2, replicas: 3}", 8, [[0, 1], [2, 3], [4, 5], [6, 7]]),
        ("dit: {replicas: 2}", 2, [[0], [1], [0]]),
        ("dit: {replicas: 2}", 0, [[None]] * 3),
        ("dit: {device: 'cuda:0', replicas: 2}", 2, [[1], [0], [0]]),
        (
            "ar: {device: cpu}, dit: {device: 'cuda:3,1, cuda:0,2', tensor_parallel: 2, replicas: 2}",
            4,
            [[None], [3, 1], [0, 2]],
        ),
    ],
)
def test_gpus_are_dealt_out_or_listed(tmp_path, stages, gpus, expected):
    workers = workers_of(tmp_path, f"models: {{m: {{stages: {{{stages}}}}}}}")
    assert [[device.index for device in local_devices(worker, gpus)] for worker in workers] == expected


@pytest.mark.parametrize("device", ["cuda:0", "cuda:0,0", "cuda:0,1,2"])
def test_a_list_of_gpus_must_fit_the_ranks(tmp_path, device):
    with pytest.raises(ValueError, match="a GPU of its own for each of 2 ranks"):
        workers_of(tmp_path, "models: {m: {}}", stages={"device": device, "tensor_parallel": 2})


@pytest.mark.parametrize("name", ["one-machine", "two-machines"])
def test_the_real_models_examples_name_each_of_their_machines_gpus_once(name):
    [model] = read_stack(ROOT / f"deploy/hunyuan-image-3/{name}.yaml").models.values()
    assert sorted(gpu for stage in model.stages.values() for gpu in listed_gpus(stage.device)) == list(range(8))


def test_a_relative_cache_folder_is_beside_the_file(tmp_path):
    [ar, _] = workers_of(tmp_path, "cache_dir: state\nmodels: {m: {}}", {"cache_type": "disk"})
    assert ar.cache_folder == tmp_path / "state"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("cache_size: lots\nmodels: {m: {}}", "cache_size"),
        ("cache_size: 0\nmodels: {m: {}}", "cache_size"),
        ("cache_type: tape\nmodels: {m: {}}", "cache_type.*'ram' or 'disk'"),
        ("cache_dir: state\nmodels: {m: {}}", "cache_dir: would do nothing"),
        ("models: {m: {cache: true}}", "models.m.cache: unknown key"),
        ("cache: false\nmodels: {m: {stages: {ar: {addresses: ['a:1']}}}}", "cache: would do nothing"),
    ],
)
def test_bad_cache_settings_are_named(tmp_path, text, problem):
    with raises("FAILED_PRECONDITION", problem):
        workers_of(tmp_path, text)


def test_the_kv_size_flag_goes_to_ar_stages(tmp_path):
    assert [w.kv_size for w in workers_of(tmp_path, "models: {m: {}}", stages={"kv_size": "1KiB"})] == [1024, None]
    with raises("INVALID_ARGUMENT", "--kv-size: would do nothing"):
        workers_of(tmp_path, "models: {m: {pipeline: hunyuan_image3_dit}}", stages={"kv_size": "1KiB"})
