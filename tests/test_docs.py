import re
from pathlib import Path

from boostr import ops
from boostr.ops import context, registry

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/ops.md").read_text(encoding="utf-8")


def test_the_example_of_an_op_and_a_kernel_runs(monkeypatch):
    monkeypatch.setattr(context, "known_backends", set(context.known_backends))
    [example] = [
        code for code in re.findall(r"```python\n(.*?)```", PAGE, re.S) if "@ops.op" in code
    ]
    names = {"__name__": "example"}
    try:
        exec(example, names)
    finally:
        del registry.all_ops["example.relu_power"]
    assert names["calls"]["relu_power", "mine"] == 1


def test_every_op_is_listed():
    names = {op.name for op in registry.all_ops.values()}
    assert names - set(ops.__all__) == {
        "int_linear",
        "int_embedding",
        "fp8_embedding",
        "fp8_matmul",
        "int_expert_linear",
        "fp8_expert_linear",
    }
    assert [name for name in names if f"`{name}" not in PAGE] == []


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
