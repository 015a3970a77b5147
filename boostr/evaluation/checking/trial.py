"""Runs documents through a model in different ways, and compares each layer's output by token.

A token is an index into `Trial.ids`, or `PAD`. Every block is given the first block's input, and
each layer's output is replaced by the right one once it has been compared. So neither a fault nor
a rounding error reaches the next layer.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from boostr.models import Cache, Decoder
from boostr.models.layers import Block
from boostr.models.layers.linear import computes_loss

PAD = -1
Tokens = list[int]

# The longest passes the end of a window or a chunk of 32 tokens. Nothing is known about `noise`.
_LENGTHS = {"long": 37, "medium": 11, "short": 7, "noise": 37}
_TOLERANCE, _TOLERANCE_16 = 2e-4, 6e-2  # of a value's magnitude plus its tensor's RMS


class Trial:
    """`faults` says what was wrong with each layer in the passes since it was last cleared."""

    def __init__(self, model: Decoder, generator: torch.Generator) -> None:
        self.model = model
        lengths = [min(n, model.config.context_length or n) for n in _LENGTHS.values()]
        bounds = itertools.pairwise([0, *itertools.accumulate(lengths)])
        self.long, self.medium, self.short, self.noise = ([*range(*ends)] for ends in bounds)
        vocabulary = min(model.num_embeddings, 1000)
        self.ids = torch.randint(vocabulary, (sum(lengths),), generator=generator, device="cpu")
        self.faults: dict[nn.Module, str] = {}
        self._expected: dict[tuple[nn.Module, int], Tensor] = {}  # by layer and call: [tokens, ...]
        self._is_learning = False
        self._tokens = torch.empty(0, 0)  # [B, S], of the pass that is running
        self._calls: Counter[nn.Module] = Counter()
        self._inputs: list[Tensor] = []  # of the blocks that are running

    def learn(self) -> None:
        """Run each document whole and alone, which defines the right outputs."""
        self._is_learning = True
        for document in self.long, self.medium, self.short:
            self.run([document])
        self._is_learning = False

    def run(self, rows: Sequence[Tokens], cache: Cache | None = None, **options: Any) -> None:
        """Make one pass, op by op, and note the layers whose outputs are wrong."""
        model, device = self.model, self.model.device
        self._tokens, self._calls, self._inputs = torch.tensor(rows, device=device), Counter(), []
        mask = self._tokens != PAD
        if computes_loss(model.lm_head):  # so the head is boostr's own
            options["logits_to_keep"] = self._tokens.new_empty(0)
        with self._probing(), ExitStack() as stack:
            if cache is not None:  # RoPE's scale may depend on the length of the whole document
                stack.enter_context(cache.prefilling([*map(self._whole_length, rows)]))
            model(self.ids_of(rows), mask, cache=cache, output_hidden_states=True, **options)

    def ids_of(self, rows: Sequence[Tokens]) -> Tensor:
        return self.ids[torch.tensor(rows, device="cpu")].to(self.model.device)

    def _whole_length(self, row: Tokens) -> int:
        return next((len(d) for d in (self.medium, self.short) if max(row) in d), len(self.long))

    @contextmanager
    def _probing(self) -> Iterator[None]:
        """Hook the decoder's children, its blocks, and the layers of any `Block` inside them."""
        model = self.model
        blocks = [module for module in model.modules() if isinstance(module, Block)]
        probed = {layer for owner in (model, model.layers, *blocks) for layer in owner.children()}
        with ExitStack() as hooks:
            for layer in probed:
                hooks.enter_context(layer.register_forward_hook(self._compare))
            for block in model.layers.children():
                hooks.enter_context(block.register_forward_pre_hook(self._enter, prepend=True))
                hooks.enter_context(block.register_forward_hook(self._leave))
            yield

    def _enter(self, block: nn.Module, arguments: tuple[Any, ...]) -> None:
        self._inputs.append(arguments[0].clone())

    def _leave(self, block: nn.Module, arguments: object, out: object) -> object:
        x = self._inputs.pop()
        if not isinstance(out, Tensor) or out.shape != x.shape:
            self.faults.setdefault(block, "it does not return one tensor in the shape of its input")
        return out if self._inputs else x

    def _compare(self, layer: nn.Module, arguments: object, out: object) -> object:
        key, tokens, count = (layer, self._calls[layer]), self._tokens, self.noise[0]
        self._calls[layer] += 1
        if not isinstance(out, Tensor) or out.shape[:2] != tokens.shape:
            return out
        if self._is_learning:
            held = self._expected.setdefault(key, out.new_zeros(count, *out.shape[2:]))
            if held.shape[1:] != out.shape[2:]:  # it is not laid out by token
                self._expected[key] = out.new_zeros(0)
            elif len(held):
                held[tokens[0]] = out[0]
            if not out.isfinite().all():
                self.faults.setdefault(layer, "its output holds NaN or an infinity")
            return out.nan_to_num(0, 0, 0)
        known = (tokens != PAD) & (tokens < count)
        if not len(self._expected.get(key, ())) or not known.any():
            return out
        want = self._expected[key][tokens[known]]
        if fault := difference(out[known], want):
            self.faults.setdefault(layer, fault)
        return out.index_put((known,), want.to(out.dtype))


def difference(got: Tensor, want: Tensor) -> str | None:
    """Describe how an output differs from the right one, or return None if only by rounding."""
    tolerance = _TOLERANCE_16 if want.itemsize == 2 else _TOLERANCE
    got, want = got.float(), want.float()
    size, errors = want.square().mean().sqrt(), (got - want).abs()
    if (errors <= tolerance * (want.abs() + size)).all():
        return None
    if not got.isfinite().all():
        return "its output holds NaN or an infinity"
    return f"its output is off by up to {errors.max():.2g}, where a typical value is {size:.2g}"
