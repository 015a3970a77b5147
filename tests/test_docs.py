"""The examples in the README and the manual run, and their links lead somewhere."""

import re
import shlex
import sys

import pytest
import torch

import boostr
import templates
import tiny
from boostr import cli, ops
from boostr.evaluation import speed
from boostr.ops import context, registry
from tiny import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
QWEN = "Qwen/Qwen2.5-1.5B-Instruct"  # a model whose template has tools
OPS_PAGE = (ROOT / "docs/ops.md").read_text(encoding="utf-8")
CODE_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.M | re.S)


@pytest.fixture
def offline_clone(tmp_path, monkeypatch, threads):
    """Work in a folder like a clone, where a model's name is the path of a tiny model."""
    boostr.save(tiny.talker(max_position_embeddings=2048), tmp_path / tiny.SMOL)
    template = (templates.FOLDER / "qwen2_5.jinja").read_text(encoding="utf-8")
    boostr.save(tiny.talker(template=template, max_position_embeddings=2048), tmp_path / QWEN)
    for name in "examples", "weights":
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    # Measuring the machine's limits takes seconds.
    monkeypatch.setattr(speed.Ceilings, "measure", lambda device: speed.Ceilings(1e10, 1e11))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_page_opens_with_an_example_that_runs(page, offline_clone, monkeypatch):
    text = page.read_text(encoding="utf-8")
    example = CODE_BLOCK.search(text)
    assert example and "\n## " not in text[: example.start()]
    language, code = example.groups()
    if language == "python":
        if not torch.cuda.is_available():
            code = code.replace('device="cuda"', 'device="cpu"')
        exec(compile(code, page.name, "exec"), {"__name__": "example"})
        return
    # Other shell commands, such as `pip install`, are left to .ci/installs.
    commands = [line for line in code.splitlines() if line.startswith("boostr ")]
    assert commands
    for command in commands:
        monkeypatch.setattr(sys, "argv", shlex.split(command, comments=True))
        with pytest.raises(SystemExit) as exit:
            cli.main()
        assert exit.value.code == 0


def test_the_example_of_an_op_and_a_kernel_runs(monkeypatch):
    monkeypatch.setattr(context, "known_backends", set(context.known_backends))
    [example] = [code for _, code in CODE_BLOCK.findall(OPS_PAGE) if "@ops.op" in code]
    names = {"__name__": "example"}
    try:
        exec(example, names)
    finally:
        del registry.all_ops["example.relu_power"]
    assert names["calls"]["relu_power", "mine"] == 1


def test_every_op_is_listed():
    names = {op.name for op in registry.all_ops.values()}
    assert names - set(ops.__all__) == {
        "int8_attention",
        "write_int8_cache",
        "int_linear",
        "qlora_linear",
        "qlora_cross_entropy",
        "int_embedding",
        "fp8_embedding",
        "fp8_matmul",
        "int_expert_linear",
        "fp8_expert_linear",
        "head_linear",
        "int_head_linear",
        "fp8_head_linear",
        "permute_columns",
        "add_low_rank",
        "add_expert_low_rank",
    }
    assert [name for name in names if f"`{name}" not in OPS_PAGE] == []


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    broken = []
    for page in *ROOT.glob("*.md"), *ROOT.glob("docs/*.md"):
        links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
        for name, anchor in links:
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, name, anchor))
    assert not broken
