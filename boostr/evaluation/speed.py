"""Prefill and decode speed through the public calls, and the ceilings that the machine sets."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from boostr.evaluation.report import used_bytes
from boostr.generation import generate, generate_batch
from boostr.models import Decoder
from boostr.models.layers import Attention, MixtureOfExperts, Router
from boostr.ops.context import profile
from boostr.quant.layers import PROJECTIONS, STACKS
from boostr.quant.weights import QuantizedWeight

GREEDY: dict[str, Any] = {"temperature": 0, "repetition_penalty": 1, "ignore_eos": True, "stop": []}


def best_seconds(run: Callable[[], object], repeats: int = 3) -> float:
    """The fastest of several runs; noise only ever adds time."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def prompt_ids(model: Decoder, length: int, seed: int = 0) -> list[int]:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(model.config.vocab_size, (length,), generator=generator).tolist()


def prefill_speed(model: Decoder, length: int, repeats: int = 3) -> float:
    """Tokens a second, for a prompt of `length` and one new token."""
    prompt = prompt_ids(model, length)
    return length / best_seconds(lambda: _generate(model, prompt, 1), repeats)


def decode_speed(
    model: Decoder, tokens: int, *, depth: int = 0, repeats: int = 3, **options: Any
) -> float:
    """Tokens a second, from one id. With `depth`, that many are already in the cache."""
    if not depth:
        return tokens / best_seconds(lambda: _generate(model, [1], tokens, **options), repeats)
    filled = model.new_cache(1, depth + tokens + 1)
    _generate(model, prompt_ids(model, depth), 0, cache=filled)

    def once() -> float:
        cache = filled.fork()
        return best_seconds(lambda: _generate(model, [1], tokens, cache=cache, **options), 1)

    return tokens / min(once() for _ in range(repeats))


def batch_speed(model: Decoder, batch: int, length: int, tokens: int, repeats: int = 3) -> float:
    """Decoded tokens a second over all rows, with the time to read the prompts taken off."""
    prompts = [prompt_ids(model, length, seed) for seed in range(batch)]

    def seconds(count: int) -> float:
        options = {**GREEDY, "max_new_tokens": count, "batch_size": batch}
        return best_seconds(lambda: list(generate_batch(model, prompts, **options)), repeats)

    return batch * (tokens - 1) / (seconds(tokens) - seconds(1))  # the first token is the prefill's


def _generate(model: Decoder, prompt: list[int], tokens: int, **options: Any) -> None:
    made = len(generate(model, prompt, max_new_tokens=tokens, **GREEDY | options).tokens)
    if made != tokens:
        raise ValueError(f"the model's context has room for {made} of the {tokens} tokens to time")


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    flops: float

    @classmethod
    def measure(cls, device: torch.device) -> "Ceilings":
        """By summing 1 GiB, and by torch's best product of 2048 x 2048 matrices.

        A GPU gets matrices of 8192, since waiting for the smaller product takes as long as it does.
        """
        values = torch.ones(1 << 28, dtype=torch.float32, device=device)
        bandwidth = values.nbytes / best_seconds(lambda: values.sum().item(), 8)

        def product_flops(dtype: torch.dtype, size: int, repeats: int) -> float:
            square = torch.ones(size, size, dtype=dtype, device=device)
            return 2 * size**3 / best_seconds(lambda: (square @ square)[0, 0].item(), repeats)

        flops = product_flops(torch.float32, 2048, 5)
        # Without bf16 instructions the large product would take minutes, so try a small one first.
        if 4 * product_flops(torch.bfloat16, 256, 3) > product_flops(torch.float32, 256, 3):
            flops = max(flops, product_flops(torch.bfloat16, 8192 if values.is_cuda else 2048, 5))
        return cls(bandwidth, flops)

    def prefill(self, model: Decoder, length: int, *, attention: bool = False) -> float:
        """Tokens a second, at 2 FLOP for each weight in the blocks' projections."""
        flops = 2 * _weights(model.layers)
        if attention:  # two products with each earlier token, of which there are length / 2
            mixers = [module for module in model.modules() if isinstance(module, Attention)]
            for mixer in mixers:
                flops += 4 * min(length // 2, mixer.window or length) * mixer.heads * mixer.head_dim
        return self.flops / flops

    def training(self, model: Decoder, full: bool) -> float:
        """Tokens a second, at 6 FLOP for each projection's weight, or 4 where it is frozen."""
        return self.flops / (
            (6 if full else 4) * (_weights(model.layers) + _weights(model.lm_head))
        )

    def decode(self, model: Decoder, *, batch: int = 1, depth: int = 0) -> float:
        """Tokens a second, by the bytes that a step must read or by its arithmetic."""
        weights = _weights(model.layers) + _weights(model.lm_head)
        cache = used_bytes(model.new_cache(batch, depth + 1).layers, depth)
        read = sum(weight.nbytes * share for weight, share in _projections(model, batch))
        by_memory = self.bytes_per_second / (read + cache)
        return min(batch * by_memory, self.flops / (2 * weights))


def _weights(part: nn.Module) -> float:
    """That a token meets."""
    return sum(weight.shape.numel() * share for weight, share in _projections(part))


def _projections(part: nn.Module, tokens: int = 1) -> list[tuple[Tensor | QuantizedWeight, float]]:
    """Each weight, and the share of it that so many tokens can be expected to meet."""
    found: list[tuple[Tensor | QuantizedWeight, float]] = []
    for module in part.modules():
        if isinstance(module, (*PROJECTIONS, Router)):
            found.append((module.weight, 1.0))
        elif isinstance(module, MixtureOfExperts):
            share = 1 - (1 - module.gate.top_k / len(module.gate.weight)) ** tokens
            found += [(m.weight, share) for m in module.modules() if isinstance(m, STACKS)]
    return found


def speed_report(model: Decoder, prompt: int, tokens: int, by_op: bool) -> dict[str, Any]:
    """What `boostr bench` tells."""
    ceilings = Ceilings.measure(model.device)
    report: dict[str, Any] = {"ceilings": asdict(ceilings)}

    def phase(count: int, speed: Callable[[int], float], ceiling: float) -> dict[str, Any]:
        best = speed(4)  # the first run also warms up
        found: dict[str, Any] = dict(
            tokens=count, tokens_per_second=best, share_of_ceiling=best / ceiling
        )
        if by_op:
            with profile() as seconds:
                total = count / speed(1)
            seconds["(Python and torch)"] = total - sum(seconds.values())
            found["seconds_by_op"] = dict(sorted(seconds.items(), key=lambda item: -item[1]))
        return found

    report["prefill"] = phase(
        prompt,
        lambda repeats: prefill_speed(model, prompt, repeats),
        ceilings.prefill(model, prompt, attention=True),
    )
    report["decode"] = phase(
        tokens,
        lambda repeats: decode_speed(model, tokens, repeats=repeats),
        ceilings.decode(model, depth=tokens // 2),
    )
    return report
