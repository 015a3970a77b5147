import json

import pytest

import boostr
import tiny
from boostr import ops


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    boostr.save(tiny.talker(), tmp_path / "model")
    (tmp_path / "text.txt").write_text("a b c d e f g h\n" * 4)
    monkeypatch.chdir(tmp_path)


def test_generate_and_eval_go_through_the_eight_bit_cache(run):
    flags = "--model", "model", "--kv-dtype", "int8", "--json"
    with ops.trace() as calls:
        assert run("generate", "a b", "--max-new-tokens", 3, *flags)[0] == 0
    assert {name for name, _ in calls if "attention" in name} == {"int8_attention"}
    code, out, _ = run("eval", "--data", "text.txt", *flags)
    assert code == 0 and 0 < json.loads(out)["kl_divergence"] < 1e-3


def test_a_bad_value_is_named(run):
    code, _, err = run("generate", "a b", "--model", "model", "--kv-dtype", "q8_0")
    assert code and "kv_dtype must be int8" in err and "q8_0" in err
