"""Revisions, tokenizers and adapters, as the commands meet them."""

import shutil
from contextlib import ExitStack

from PIL import Image

from baton import Client
from tests.support.cases import CHECKPOINT, edit_json
from tests.support.hub import TOKEN, mock_hub
from tests.support.processes import baton, running, wait_for


def test_every_process_reads_the_revision_of_a_gated_repo(tmp_path):
    with mock_hub({"lab/gated": {"v2": CHECKPOINT}}, tmp_path / "cache") as hub:  # it has no main
        env = hub.env | {"HF_TOKEN": TOKEN}
        request = ["a fox", "--size=64x64", "--steps=1", "--pipeline=hunyuan_image3_dit", "-o", tmp_path / "fox.png"]
        run = baton("generate", *request, "--model=lab/gated", "--revision=v2", env=env)
        assert run.returncode == 0, run.stderr
        assert Image.open(tmp_path / "fox.png").format == "PNG"
        for command in ("serve", "gateway"):
            assert "has no revision 'v3'" in baton(command, "lab/gated", env=env | {"BATON_REVISION": "v3"}).stderr
        assert "has no revision 'v3'" in baton("worker", "ar", "lab/gated", "--revision=v3", "--port=0", env=env).stderr
        (tmp_path / "stack.yaml").write_text("{version: 1, models: {a: {model: lab/gated, revision: v3}}}")
        assert "has no revision 'v3'" in baton("serve", "--config", tmp_path / "stack.yaml", env=env).stderr


def test_a_dry_run_checks_the_adapters(tmp_path):
    run = baton("serve", CHECKPOINT, "--dry-run", "--adapter", f"ink={tmp_path}/absent")
    assert (run.returncode, "absent': no such folder" in run.stderr) == (1, True)


def test_a_worker_with_another_tokenizer_is_refused_and_one_with_none_is_not(pipelines, tmp_path):
    folder = pipelines("z_image")[1]
    other, bare = (shutil.copytree(folder, tmp_path / name) for name in ("other", "bare"))
    edit_json(other / "tokenizer/tokenizer.json", {"normalizer": {"type": "Lowercase"}})
    shutil.rmtree(bare / "tokenizer")
    with ExitStack() as stack:
        encoder, dit = (stack.enter_context(running("worker", *own)) for own in (("encoder", other), ("dit", bare)))
        workers = f"--worker=encoder={encoder.address}", f"--worker=dit={dit.address}"
        client = stack.enter_context(Client(stack.enter_context(running("gateway", folder, *workers)).address))

        def states():
            return [("tokenizer differs" in replica.problem, replica.ready) for replica in client.models()[0].replicas]

        wait_for(lambda: states() == [(True, False), (False, True)])
