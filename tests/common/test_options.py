"""The option table against the proto, and what comes from it."""

import os
import re
import shutil
import subprocess
import sys

from baton.config.choices import BACKENDS_HELP
from baton.config.options import EMBED_OPTIONS, OPTIONS
from baton.config.step_caches import CONFIGS
from baton.v1.gateway_pb2 import EmbedRequest, GenerateRequest
from tests.support.cases import ROOT


def test_every_field_of_a_request_has_a_row():
    for message, own, rows in ((GenerateRequest, "prompt", OPTIONS), (EmbedRequest, "inputs", EMBED_OPTIONS)):
        assert set(message.DESCRIPTOR.fields_by_name) - {own} == set(rows) - {"trace_headers"}


def test_a_new_row_reaches_the_client_the_command_line_files_http_defaults_and_the_playground(tmp_path):
    copy = shutil.copytree(ROOT / "common/baton", tmp_path / "baton", ignore=shutil.ignore_patterns("miniature"))
    row = '    eta: Annotated[float | None, Option("image", "Fresh noise.", (0, 1), label="Eta")]\n'
    table = copy / "config/options.py"
    table.write_text(table.read_text().replace("    mode: Annotated", f"{row}    mode: Annotated"))
    program = """from tests.support.surface import names
from baton.config import defaults
from baton_gateway.api.http import playground
print(*sorted(name for name in names() if name.endswith("eta")), sep="\\n")
print("eta" in defaults._NAMES, "Eta" in str(playground._NUMBERS))"""
    path = os.pathsep.join([str(tmp_path), str(ROOT), os.environ.get("PYTHONPATH", "")])
    run = subprocess.run([sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": path}, capture_output=True)
    assert run.stdout.decode().splitlines() == [
        "/v1/chat/completions eta",
        "/v1/images/edits eta",
        "/v1/images/generations eta",
        "/v1/jobs eta",
        "/v1/videos eta",
        "baton bench --eta",
        "baton generate --eta",
        "prompts eta",
        "python Options.eta",
        "True True",
    ], run.stderr


def test_the_help_names_every_step_cache():
    assert set(re.findall(r"\w*cache\w*", BACKENDS_HELP)) == set(CONFIGS)
