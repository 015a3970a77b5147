"""When AMX and i8mm are chosen. Their products are tested under emulation, in tests/native."""

from types import SimpleNamespace

import pytest

from boostr.ops.cpu import isa
from boostr.ops.cpu.isa import chosen

pytestmark = pytest.mark.skipif(not hasattr(chosen, "__wrapped__"), reason="the library is fixed")
each_kind = pytest.mark.parametrize(
    ("matrix", "plain", "cap"), [("amx", "avx512bf16", "avx512"), ("i8mm", "neondot", "neon")]
)


def pretend(monkeypatch, supported, faulty=None):
    """Stand in for a processor, and return a list that gains each name that it is asked about."""
    asked = []

    def supports(name):
        asked.append(name)
        return name in supported

    monkeypatch.delenv("BOOSTR_CPU_ISA", raising=False)
    monkeypatch.setattr(isa, "open_library", lambda n: SimpleNamespace(name=n, supports=supports))
    monkeypatch.setattr(isa, "disagreement", lambda a, _: "int_linear" * (a.name == faulty))
    return asked


@each_kind
def test_they_are_the_default_and_a_cap_turns_them_off(matrix, plain, cap, monkeypatch):
    asked = pretend(monkeypatch, (matrix, plain))
    choice = chosen.__wrapped__()
    assert choice.library.name == matrix and choice.reason.endswith(f"with {matrix}")
    asked.clear()
    monkeypatch.setenv("BOOSTR_CPU_ISA", cap)
    assert chosen.__wrapped__().library.name == plain
    assert matrix not in asked  # asking about AMX changes the process


@each_kind
def test_a_wrong_result_gives_up_only_the_matrix_instructions(matrix, plain, cap, monkeypatch):
    pretend(monkeypatch, (matrix, plain), faulty=matrix)
    with pytest.warns(UserWarning, match=f"the {matrix} build of int_linear disagrees"):
        assert chosen.__wrapped__().library.name == plain
