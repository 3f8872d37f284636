import pytest
from structlog.testing import capture_logs

from baton.config.settings import GatewaySettings, read_stack
from baton_gateway.api.keys import Keys
from baton_gateway.database import Database
from tests.support.cases import raises

VERSION_1 = """version: 1
keys:
  app: {key: hush-one}
  trial:
    key: hush-two
    max_requests: 2
    max_request_bytes: 8MiB
    max_prompt_tokens: 2000
    max_input_pixels: 13000000
    max_pixels: 1048576
    max_steps: 50
"""


def keys_of(tmp_path, content, **settings):
    (tmp_path / "keys.yaml").write_bytes(content)
    own = GatewaySettings(version=1, models={"m": {}}, api_keys=str(tmp_path / "keys.yaml"), **settings)
    return Keys(own, Database("none", 0))


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r\n")])
def test_a_version_1_file_opens_however_it_was_saved(tmp_path, encoding, line_end):
    keys = keys_of(tmp_path, VERSION_1.replace("\n", line_end).encode(encoding), api_key="hush-three")
    headers = ["Bearer hush-one", "bearer  hush-two", "BEARER hush-three"]
    assert [keys.tenant([("authorization", value)]).name for value in headers] == ["app", "trial", "default"]


@pytest.mark.parametrize(
    ("entries", "problem"),
    [
        ("{a: {key: hush}, b: {key: hush}}", "a and b have the same key"),
        ("{a: {key: hush hush}}", "keys.a.key: must be 1 to 256"),
        ("{a: hush}", "keys: entry 1 must be"),
        ("{a: {key: one}, hush: {max_steps: 2}}", "keys: entry 2 must be"),
        ('{a: {key:"hush"}}', "a space after each colon"),
        ("{a: {key=hush}}", "entry 1"),
        ("{a: {key: one,hush}}", "keys.a: has an unknown key"),
        ("\n  a: {key: one}\n  a: {key: hush}", "line 4: a is given twice"),
        ("{a: {key: *hush}}", "line 2"),
        ("{a: {key: 'hush}}", "line 2"),
        ("{a: {key: hush, max_step: 1}}", "max_step: unknown key"),
        ("{}", "keys"),
        ("\n\ta: {key: hush}", "line 3: has a tab"),
    ],
)
def test_a_bad_file_is_named_and_not_quoted(tmp_path, entries, problem):
    with raises("FAILED_PRECONDITION", problem) as caught:
        keys_of(tmp_path, f"version: 1\nkeys: {entries}".encode())
    assert "hush" not in str(caught.value).replace(str(tmp_path), "")


@pytest.mark.parametrize(("line", "warnings"), [("api_key:", 1), ("api_keys:", 1), ("api_key: hush", 0), ("", 0)])
def test_a_blank_key_brings_a_warning(tmp_path, line, warnings):
    (tmp_path / "stack.yaml").write_text(f"version: 1\n{line}\nmodels: {{m: {{}}}}")
    with capture_logs() as logged:
        Keys(GatewaySettings(**read_stack(tmp_path / "stack.yaml").model_dump(exclude_unset=True)), Database("none", 0))
    assert ["anyone may call" in record["event"] for record in logged] == [True] * warnings


def test_a_key_may_come_from_a_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("APP_KEY", "hush-one\n")
    keys = keys_of(tmp_path, b'version: 1\nkeys: {app: {key: "${APP_KEY}"}}')
    assert keys.tenant([("authorization", "Bearer hush-one")]).name == "app"
