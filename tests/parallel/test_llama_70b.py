"""The memory that the docs give for Llama 3 70B on eight cards, from a real split."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import boostr
import ranks
from boostr.models.parallel import split
from boostr.quant import surgery
from boostr.quant.schemes import Recipe
from boostr.runtime.ranks import ALONE
from boostr.training.fitting import bytes_to_train

CONFIG = dict(
    model_type="llama",
    vocab_size=128_256,
    hidden_size=8192,
    intermediate_size=28_672,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
)


def gigabytes_on_the_first_card():
    """It holds the largest share. torch's fake group stands in for the other seven ranks."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    model = boostr.from_config(CONFIG, device="meta", dtype="bfloat16")
    sizes = {"whole": sum(p.nbytes for p in model.parameters())}
    split(model, init_device_mesh("cpu", (8,)))
    sizes["bf16"] = sum(p.nbytes for p in model.parameters())
    sizes["cache"] = sum(t.nbytes for state in model.cache_spec(1, 8192) for t in state.tensors())
    codes = surgery.planned(model, Recipe("int4"))
    sizes["int4"] = sum(codes.get(p, p).nbytes for p in model.parameters())
    sizes["full"] = sizes["bf16"] + bytes_to_train(model, torch.bfloat16)
    sizes["full, in four groups"] = bytes_to_train(model, torch.bfloat16, shards=4)
    model.requires_grad_(False).layers[-20:].requires_grad_()
    sizes["last 20 blocks"] = sizes["bf16"] + bytes_to_train(model, torch.bfloat16)
    with mock.patch("boostr.runtime.ranks.team", return_value=ALONE):  # no rank is there to agree
        boostr.add_lora(model, rank=16)
    held = sum(p.nbytes for p in model.parameters())
    sizes["lora"] = held + bytes_to_train(model, torch.bfloat16)
    sizes["lora on int4"] = sizes["lora"] - sizes["bf16"] + sizes["int4"]
    return {name: size / 1e9 for name, size in sizes.items()}


def test_the_memory_of_a_card():
    ending = ranks.alone(gigabytes_on_the_first_card)
    assert ending.error is None, ending.error
    want = dict(whole=141.1, bf16=17.6, cache=0.336, int4=5.10, full=159, lora=19.3)
    want |= {"full, in four groups": 35.3, "last 20 blocks": 51.9, "lora on int4": 6.7}
    assert ending.result == pytest.approx(want, rel=0.003)
