import boostr
import ggufs


def test_export_writes_parts_and_does_not_overwrite_them_unasked(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = ggufs.saved(ggufs.model(), tmp_path)
    command = "export", "--model", source, "--output", "a.gguf", "--max-shard-size"
    assert "max_shard_size" in run(*command, "large")[2]
    assert run(*command, "300kB") == (0, "wrote a-00001-of-00002.gguf\n", "")
    assert "a-00001-of-00002.gguf exists" in run(*command, "300kB")[2]
    assert run(*command, "300kB", "--overwrite")[0] == 0
    assert "ends in .gguf" in run(*command[:4], "folder", "--max-shard-size", "1GB")[2]


def test_export_joins_parts_beside_them(run, tmp_path):
    boostr.save(ggufs.model(), path := tmp_path / "a.gguf", max_shard_size="300kB")
    parts = sorted(tmp_path.iterdir())
    assert run("export", "--model", parts[0], "--output", path)[0] == 0
    assert sorted(tmp_path.iterdir()) == [*parts, path]
