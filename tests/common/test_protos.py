import subprocess
import sys

from baton import Options
from baton.v1.gateway_pb2 import GenerateRequest
from tests.support.cases import ROOT


def stubs_in(folder):
    return {path.name: path.read_text() for path in (folder / "baton/v1").glob("*_pb2*")}


def test_the_stubs_are_fresh(tmp_path):
    outputs = [f"--{kind}_out={tmp_path}" for kind in ("python", "pyi", "grpc_python")]
    protos = ROOT.glob("protos/baton/v1/*.proto")
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'protos'}", *outputs, *protos], check=True)
    assert stubs_in(tmp_path) == stubs_in(ROOT / "common"), "run `make protos`"


def test_the_client_offers_every_field_of_a_request():
    assert {"prompt", *Options.__annotations__} - {"trace_headers"} == set(GenerateRequest.DESCRIPTOR.fields_by_name)
