"""What holds for every op."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from boostr import ops
from boostr.ops.arguments import tensors_in
from boostr.ops.checking import sample_calls
from boostr.ops.registry import all_ops

every_op = pytest.mark.parametrize("op", all_ops.values(), ids=lambda op: op.name)
# The others' results are Python numbers, which the meta device cannot give, and fit any shape.
every_op_of_shaped_tensors = pytest.mark.parametrize(
    "op",
    [op for op in all_ops.values() if not op.__module__.endswith("loss_scaling")],
    ids=lambda op: op.name,
)


@every_op_of_shaped_tensors
def test_it_runs_on_another_device(op):
    for args, kwargs in list(sample_calls(op, torch.float32))[-3:]:
        want = tensors_in([op(*args, **kwargs)])
        args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to("meta"), (args, kwargs))
        got = tensors_in([op(*args, **kwargs)])
        assert [(t.shape, t.dtype, t.is_meta) for t in got] == [
            (t.shape, t.dtype, True) for t in want
        ]


@every_op_of_shaped_tensors
def test_a_tensor_of_the_wrong_size_is_refused(op, backend):
    """Whichever argument is bent, the result is an error or an answer, never a crash."""
    args, kwargs = list(sample_calls(op, torch.float32))[-1]
    refused = 0
    for name, value in [*enumerate(args), *kwargs.items()]:
        if not isinstance(value, torch.Tensor):
            continue
        for bent in value[None], torch.cat([value, value], -1), value[..., :0], value.to("meta"):
            bent_args = [bent if i == name else arg for i, arg in enumerate(args)]
            try:
                op(*bent_args, **{key: bent if key == name else arg for key, arg in kwargs.items()})
            except ops.InvalidArgument as error:
                assert error.arg in str(error)
                refused += 1
    assert refused


def test_the_error_says_what_was_expected_and_what_came():
    with pytest.raises(ValueError, match=r"'weight': expected shape \[D=4\], got \[5\]"):
        ops.rms_norm(torch.ones(2, 4), torch.ones(5), 1e-6)


def test_the_gated_norm_takes_the_rms_of_each_group(backend):
    x = torch.randn(3, 64)
    x[:, 32:] *= 100
    y = ops.gated_rms_norm(x, torch.full_like(x, 2.0), torch.ones(64), 1e-5, groups=2)
    rms = y.view(3, 2, 32).square().mean(-1).sqrt()
    torch.testing.assert_close(rms, torch.ones(3, 2), atol=1e-3, rtol=0)


@every_op
def test_a_number_of_the_wrong_kind_is_refused(op, backend):
    args, kwargs = list(sample_calls(op, torch.float32))[-1]
    for name, value in [*enumerate(args), *kwargs.items()]:
        if type(value) in (int, float):
            with pytest.raises(ops.InvalidArgument):
                op(
                    *["1" if i == name else arg for i, arg in enumerate(args)],
                    **{k: "1" if k == name else v for k, v in kwargs.items()},
                )
