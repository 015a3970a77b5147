"""The Triton kernels inside a graph of torch.compile."""

import torch

import card
import tiny
from boostr import ops


def test_a_compiled_function_keeps_the_kernels_and_their_backward_passes():
    def mlp(x, gain, weight):
        normed = ops.rms_norm(x + 1, gain, 1e-5)
        return ops.swiglu(normed, ops.linear(normed, weight)).square().mean()

    shapes = (3, 16), (16,), (16, 16)
    inputs = [torch.randn(shape, device=card.DEVICE, requires_grad=True) for shape in shapes]
    backend = "inductor" if torch.cuda.is_available() else "aot_eager"
    with ops.trace() as calls:
        got = torch.compile(mlp, backend=backend, fullgraph=True)(*inputs)
    assert calls == {(name, "cuda"): 1 for name in ("rms_norm", "linear", "swiglu")}
    with ops.use_backend("reference"):
        want = mlp(*inputs)
    tiny.assert_matches(*((loss, torch.autograd.grad(loss, inputs)) for loss in (got, want)))
