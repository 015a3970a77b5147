"""What hooks, ops and layers of a user's cost in decoding. docs/performance.md gives the method."""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import boostr
from boostr import ops
from boostr.models import Decoder, State, Step, layers
from boostr.runtime.replay import Replay


@ops.op
def swiglu_in_torch(gate: Tensor, up: Tensor) -> Tensor:
    return gate * gate.sigmoid() * up


class Wrapper(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, *args: Any) -> Any:
        return self.inner(*args)


@dataclass(eq=False)
class Memory(State):
    hidden: Tensor  # [B, dim]


class MinGRU(layers.Mixer):
    """A gated linear recurrence, with nothing but torch in it."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.inner, self.outer = nn.Linear(dim, 2 * dim, False), nn.Linear(dim, dim, False)

    def new_state(self, batch: int, max_length: int, dtype: torch.dtype) -> Memory:
        return Memory(torch.empty(batch, self.outer.in_features, dtype=dtype))

    def forward(self, x: Tensor, step: Step, state: Memory) -> Any:
        gates, values = self.inner(x).chunk(2, -1)
        outputs = []
        for gate, value in zip(gates.sigmoid().unbind(1), values.unbind(1), strict=True):
            outputs.append(state.hidden.lerp_(value, gate).clone())
        return self.outer(torch.stack(outputs, 1))


def steer(model: Decoder, blocks: slice) -> None:
    vector = torch.full([model.config.hidden_size], 0.01, dtype=model.dtype)
    for block in model.layers[blocks]:
        block.register_forward_hook(lambda module, args, out: out + vector)


def use_own_op(model: Any, blocks: slice) -> None:
    for block in model.layers[blocks]:
        block.mlp.activation = swiglu_in_torch


def wrap(model: Decoder, blocks: slice) -> None:
    for number in range(len(model.layers))[blocks]:
        model.layers[number] = Wrapper(model.layers[number])


def use_own_mixer(model: Decoder, blocks: slice) -> None:
    for block in model.layers[blocks]:
        block.self_attn = MinGRU(model.config.hidden_size).to(model.dtype)


ONE, ALL = slice(10, 11), slice(None)
CHANGES: dict[str, tuple[Callable[[Decoder, slice], None], slice]] = {
    "One hook": (steer, ONE),
    "One op": (use_own_op, ONE),
    "One wrapped block": (wrap, ONE),
    "A hook on every block": (steer, ALL),
    "An op in every block": (use_own_op, ALL),
    "Every block wrapped": (wrap, ALL),
    "A mixer in every block": (use_own_mixer, ALL),
}


def seconds(model: Decoder, tokens: int) -> float:
    """For each token."""
    start = time.perf_counter()
    options = dict(max_new_tokens=tokens, temperature=0, ignore_eos=True, speculate=False)
    boostr.generate(model, [1], **options)
    return (time.perf_counter() - start) / tokens


def seconds_op_by_op(model: Decoder, tokens: int) -> float:
    replays = Replay.run
    Replay.run = lambda self, step, inputs, *_, **__: step(*inputs)  # type: ignore[method-assign]
    try:
        return seconds(model, tokens)
    finally:
        Replay.run = replays  # type: ignore[method-assign]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quant", default="int4")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default="", help="run the rows whose names contain this")
    args = parser.parse_args()
    floats = boostr.load(args.model)
    plain = boostr.quantize(copy.deepcopy(floats), args.quant)
    print("| | ms a token | To the plain model | Op by op, ms | Speed-up |\n|---|--:|--:|--:|--:|")
    for name, (change, blocks) in CHANGES.items():
        if args.only in name:
            change(model := copy.deepcopy(floats), blocks)
            boostr.quantize(model, args.quant)
            # The machine's speed drifts, so each ratio is of two runs that follow each other.
            runs = [
                (
                    seconds(plain, args.tokens),
                    seconds(model, args.tokens),
                    seconds_op_by_op(model, args.tokens // 4),
                )
                for _ in range(args.rounds + 1)
            ][1:]
            rows = [(1e3 * own, own / base, 1e3 * slow, slow / own) for base, own, slow in runs]
            cells = map(statistics.median, zip(*rows, strict=True))
            print("| {} | {:.2f} | {:.2f}x | {:.1f} | {:.1f}x |".format(name, *cells), flush=True)


if __name__ == "__main__":
    main()
