"""Measures prefill and decode speed, and the limits that memory and compute set on them."""

import timeit
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from boostr.evaluation.report import used_bytes
from boostr.generation import generate
from boostr.models import Decoder
from boostr.models.layers import Attention, MixtureOfExperts, Router
from boostr.models.layers.latent import LatentAttention
from boostr.ops.context import profile
from boostr.quant.layers import PROJECTIONS, STACKS
from boostr.quant.weights import QuantizedWeight
from boostr.runtime.bandwidth import measure_bandwidth

GREEDY: dict[str, Any] = {"temperature": 0, "repetition_penalty": 1, "ignore_eos": True, "stop": []}
GREEDY["speculate"] = False  # a model that loops would otherwise seem to beat the memory's limit


def best_seconds(run: Callable[[], object], repeats: int = 3) -> float:
    """Return the time of the fastest of several runs, since noise only ever adds time."""
    return min(timeit.repeat(run, "gc.enable()", repeat=repeats, number=1))


def prompt_ids(model: Decoder, length: int, seed: int = 0) -> list[int]:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(model.config.vocab_size, (length,), generator=generator).tolist()


def prefill_speed(model: Decoder, length: int, repeats: int = 3) -> float:
    """Return the tokens a second at which a prompt of `length` tokens is processed."""
    prompt = prompt_ids(model, length)
    return length / best_seconds(lambda: generate_exactly(model, prompt, 1), repeats)


def decode_speed(model: Decoder, tokens: int, repeats: int = 3) -> float:
    """Return the tokens a second at which `tokens` are decoded after a prompt of one."""
    return tokens / best_seconds(lambda: generate_exactly(model, [1], tokens), repeats)


def generate_exactly(model: Decoder, prompt: list[int], tokens: int, **options: Any) -> None:
    made = len(generate(model, prompt, max_new_tokens=tokens, **GREEDY | options).tokens)
    if made != tokens:
        raise ValueError(f"the model's context has room for {made} of the {tokens} tokens to time")


@dataclass(frozen=True)
class Ceilings:
    """A device's peak memory bandwidth and FLOP/s, and the tokens a second that they allow."""

    bytes_per_second: float
    flops: float

    @classmethod
    def measure(cls, device: torch.device) -> "Ceilings":
        """Time reading 1 GiB, and square matmuls (larger on a GPU, to hide launch latency)."""

        def product_flops(dtype: torch.dtype, size: int, repeats: int) -> float:
            square = torch.ones(size, size, dtype=dtype, device=device)
            return 2 * size**3 / best_seconds(lambda: (square @ square)[0, 0].item(), repeats)

        flops = product_flops(torch.float32, 2048, 5)
        # Without bf16 instructions the large product would take minutes, so try a small one first.
        if 4 * product_flops(torch.bfloat16, 256, 3) > product_flops(torch.float32, 256, 3):
            size = 8192 if device.type == "cuda" else 2048
            flops = max(flops, product_flops(torch.bfloat16, size, 5))
        return cls(measure_bandwidth(device), flops)

    def prefill(self, model: Decoder, length: int, *, attention: bool = False) -> float:
        """Return the limit on prefill, at 2 FLOP for each weight that every token goes through.

        Only the last token needs the head, and any final blocks that borrow earlier blocks' keys.
        """
        last_only = model.lm_head, *model.layers[model.first_borrower or len(model.layers) :]
        flops = 2 * (_active_weights(model) - _active_weights(*last_only))
        if attention:
            flops += sum(_attention_flops(module, length) for module in model.modules())
        return self.flops / flops

    def training(self, model: Decoder, full: bool) -> float:
        """Return the limit on training, at 6 FLOP for each weight, or 4 if they are frozen."""
        return self.flops / ((6 if full else 4) * _active_weights(model))

    def decode(self, model: Decoder, *, batch: int = 1, depth: int = 0) -> float:
        """Return the limit on decoding, by the bytes that a step reads or by its arithmetic."""
        weights = _active_weights(model)
        cache = used_bytes(model.new_cache(batch, depth + 1).layers, depth)
        read = sum(weight.nbytes * share for weight, share in _projections(model, batch))
        by_memory = self.bytes_per_second / (read + cache)
        return min(batch * by_memory, self.flops / (2 * weights))


def _attention_flops(mixer: nn.Module, length: int) -> int:
    """Count a token's products with the keys and values before it, `length / 2` on average."""
    if isinstance(mixer, Attention):
        return 4 * min(length // 2, mixer.window or length) * mixer.heads * mixer.head_dim
    if isinstance(mixer, LatentAttention):
        return 2 * (length // 2) * mixer.heads * (mixer.key_dim + mixer.rope_dim + mixer.value_dim)
    return 0


def _active_weights(*parts: nn.Module) -> float:
    """Count the weights that one token is multiplied by."""
    return sum(w.shape.numel() * share for part in parts for w, share in _projections(part))


def _projections(part: nn.Module, tokens: int = 1) -> list[tuple[Tensor | QuantizedWeight, float]]:
    """List each weight, with the expected fraction of it that this many tokens read."""
    found: list[tuple[Tensor | QuantizedWeight, float]] = []
    for module in part.modules():
        if isinstance(module, (*PROJECTIONS, Router)):
            found.append((module.weight, 1.0))
        elif isinstance(module, MixtureOfExperts):
            share = 1 - (1 - module.gate.top_k / len(module.gate.weight)) ** tokens
            found += [(m.weight, share) for m in module.modules() if isinstance(m, STACKS)]
    return found


def speed_report(model: Decoder, prompt: int, tokens: int, by_op: bool) -> dict[str, Any]:
    """Make the report of `boostr bench`."""
    ceilings = Ceilings.measure(model.device)
    report: dict[str, Any] = {"ceilings": asdict(ceilings)}
    for phase, speed, count, ceiling in (
        ("prefill", prefill_speed, prompt, ceilings.prefill(model, prompt, attention=True)),
        ("decode", decode_speed, tokens, ceilings.decode(model, depth=tokens // 2)),
    ):
        best = speed(model, count, repeats=4)  # the first run also warms up
        report[phase] = dict(tokens=count, tokens_per_second=best, share_of_ceiling=best / ceiling)
        if by_op:
            with profile() as seconds:
                total = count / speed(model, count, repeats=1)
            seconds["(Python and torch)"] = total - sum(seconds.values())
            report[phase]["seconds_by_op"] = dict(sorted(seconds.items(), key=lambda s: -s[1]))
    return report
