import pytest

import tiny
from boostr.evaluation.speed import Ceilings

BLOCKS, HEAD = 2 * (48 * (48 + 24 + 24 + 48) + 3 * 48 * 101), 48 * tiny.VOCAB


def test_ceilings_count_the_work_of_a_token():
    model, machine = tiny.model("llama").bfloat16(), Ceilings(bytes_per_second=1e9, flops=4e9)
    assert machine.prefill(model, 100) == pytest.approx(4e9 / (2 * BLOCKS))
    assert machine.prefill(model, 100, attention=True) == pytest.approx(
        4e9 / (2 * BLOCKS + 2 * 4 * 48 * 50)
    )
    assert machine.decode(model, depth=10) == pytest.approx(
        1e9 / (2 * (BLOCKS + HEAD + 2 * 2 * 24 * 10))
    )
    assert machine.decode(model, batch=8) == pytest.approx(4e9 / (2 * (BLOCKS + HEAD)))
