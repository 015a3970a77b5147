import json

import pytest

import tiny

PAIRS = "prompt,chosen,rejected\nSay one.,One!,Never\nSay two.,Two!,No\n"


def test_a_csv_of_pairs_is_checked_and_trained_on(run, tmp_path):
    (data := tmp_path / "pairs.csv").write_text(PAIRS)
    command = "finetune", "--model", tiny.ROOT / "weights/tiny-llama", "--data", data
    code, out, _ = run(*command, "--dry-run")
    assert code == 0 and "Say one.⟦One!" in out and "Say one.⟦Never" in out
    options = "--steps", 2, "--beta", 0.5, "--lr", 1e-3, "--json"
    code, out, _ = run(*command, "--output", tmp_path / "out", *options)
    first, second = json.loads(out)["losses"]
    assert code == 0 and first == pytest.approx(0.6931, abs=1e-4) and second < 0.5
