import re
from pathlib import Path

from boostr import ops
from boostr.ops import context, registry

PAGE = (Path(__file__).parents[1] / "docs/ops.md").read_text(encoding="utf-8")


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
