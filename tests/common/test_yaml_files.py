"""Stack files as people type them."""

import pytest

from baton.config.settings import read_stack
from tests.support.cases import raises


def read(tmp_path, text):
    (tmp_path / "stack.yaml").write_text(f"version: 1\n{text}")
    return read_stack(tmp_path / "stack.yaml")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("port: 1\nmodels: {m: {}}\nport: 2", "line 4: port is given twice, first on line 2"),
        ("models:\n  m: {}\n  'm': {}", "line 4: m is given twice"),
        ("models: {m: {pipeline: {stages: [{id: a, id: b}]}}}", "id is given twice"),
        ("api_key: ${NOT_EXPORTED}", "line 2: the variable NOT_EXPORTED is unset"),
        ("api_key: $NOT_EXPORTED", "the variable NOT_EXPORTED is unset"),
        ("api_key: ${EMPTY}", "the variable EMPTY is unset or empty"),
        ("api_key: ${env:KEY}", "a variable is written"),
        ("models: {m: {model: ${FOLDER}}}", "needs quotes"),
        ("api_key:\N{NO-BREAK SPACE}hush\nport: 1", "line 2: .*no-break space"),
        ("port:\N{NO-BREAK SPACE} 1\n# two\nmodels: {m: {}}", "line 2: .*no-break space"),
        ("models:\n\N{NO-BREAK SPACE} m:\n    model: a\n  n: {}", "line 3: .*no-break space"),
        ("models:\n\tm: {}", "line 3: has a tab"),
        ("models:\n  m:", "models.m: is empty"),
        ("models: {m: {}, api_key:hush}", "models.api_key"),
        ("models: {m: {hush}}", "models.m: has an unknown key"),
        ("log_level: info\n  cluster_token:hush", "log_level"),
        ("api_key: !hush'hush a", "line 2"),
        ("api_key: !!int hush", "put it in quotes"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is(tmp_path, monkeypatch, text, problem):
    monkeypatch.setenv("EMPTY", "")
    with raises("FAILED_PRECONDITION", problem) as caught:
        read(tmp_path, text)
    assert "hush" not in str(caught.value).replace(str(tmp_path), "")


def test_variables_are_filled_in_once_and_stay_out_of_prompts(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "a:#{${PORT}")
    monkeypatch.setenv("PORT", "6001")
    stack = read(
        tmp_path,
        "api_key: &key ${KEY}\ncluster_token: *key\nport: $PORT\nhost: ${NOT_EXPORTED:-::1}\n"
        "models: {m: {model: 'a/$${b}-${PORT}$c', defaults: {system: 'It costs ${KEY}'}}}",
    )
    assert (stack.api_key, stack.cluster_token, stack.port, stack.host) == ("a:#{${PORT}", "a:#{${PORT}", 6001, "::1")
    assert (stack.models["m"].model, stack.models["m"].defaults) == ("a/${b}-6001$c", {"system": "It costs ${KEY}"})


def test_a_merged_key_may_be_overridden(tmp_path):
    stack = read(tmp_path, "models: {m: {stages: {ar: &all {replicas: 2, threads: 3}, dit: {<<: *all, replicas: 4}}}}")
    dit = stack.models["m"].stages["dit"]
    assert (dit.replicas, dit.threads) == (4, 3)
