import json

import boostr
import tiny


def test_a_classifier_from_a_table_to_its_confusions(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    boostr.save(tiny.talker(), "base")
    label = "[b]\x1b[2J"  # neither markup nor an escape may reach the terminal
    (tmp_path / "a.csv").write_text(f"text,label\nHi,{label}\nHi,ham\nHi,ham\n")
    flags = "--data", "a.csv", "--system", "Sort it."
    assert "[system]Sort it." in run("finetune", "--model", "base", *flags, "--dry-run")[1]
    assert run("finetune", "--model", "base", *flags, "--output", "out")[0] == 0
    answer = json.loads(run("generate", "--model", "out", "Hi", "--json")[1])["text"]
    right = {label: 1, "ham": 2}[answer]

    code, out, _ = run("eval", "--model", "out", "--data", "a.csv")
    assert code == 0 and f"accuracy {right / 3:.1%} ({right} of 3)" in out
    assert "always answering ham would give 66.7%" in out and "[b]\\x1b[2J" in out

    found = json.loads(run("eval", "--model", "out", *flags, "--reference", "base", "--json")[1])
    assert found["correct"] == right and found["reference"]["outside_labels"] == 0
    wrong = "ham" if answer == label else label
    assert found["confusions"] == [{"label": wrong, "answer": answer, "times": 3 - right}]
    table = run("eval", "--model", "out", *flags, "--reference", "base")[1]
    before = found["reference"]["accuracy"]
    assert before > 0 and f"accuracy {right / 3:.1%} {before:.1%}" in " ".join(table.split())
    free = run("eval", "--model", "out", "--data", "a.csv", "--no-hold-labels")
    assert "accuracy 0.0%" in free[1]
