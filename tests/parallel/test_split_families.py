"""Every family gives on several ranks what it gives in one process."""

import pytest
import torch

import ranks
import zoo
from boostr.models import parallel
from splits import check_decoding, check_training, is_split, pair, some_ids
from tiny_configs import CONFIGS

NO_DROPOUT = {"gpt2": dict(embd_pdrop=0, attn_pdrop=0, resid_pdrop=0)}
# On three ranks, two groups of keys are held by two ranks and by one.
UNEVEN = ["olmo2", "phi3", "falcon_h1", "qwen3_next", "gemma4_text", "deepseek_v3", "lfm2"]


def held_share(whole, split):
    """Check that every layer with a plan is split. Return the part of the weights on this rank."""
    for block in split.layers:
        assert all(is_split(layer) for layer in block.children() if hasattr(layer, "split_plan"))
    shares, tensors = parallel.shares(split), split.state_dict()
    assert {"embed_tokens.weight", "lm_head.weight"} <= shares.keys()
    for name, tensor in whole.state_dict().items():
        assert torch.equal(shares[name].take(tensor) if name in shares else tensor, tensors[name])
    names = [name for name, _ in whole.named_parameters() if name != "wpe.weight"]
    own, total = (sum(m.get_parameter(n).numel() for n in names) for m in (split, whole))
    return own / total


def compare(names):
    results = {}
    for name in names:
        try:
            whole, split = pair(name, **NO_DROPOUT.get(name, {}))
            share, ids = held_share(whole, split), some_ids(whole)
            logits, replay = check_decoding(whole, split, ids)
            assert (replay.obstacle, replay.steps, replay.in_python) == (None, 2, [])
            split.recompute = len(results) % 2 == 1 or name == "mixtral"
            check_training(whole, split, ids)
            results[name] = share, logits
        except Exception as error:
            error.add_note(f"in {name}")
            raise
    return results


@pytest.mark.parametrize(("size", "names"), [(2, [*CONFIGS]), (3, UNEVEN), (4, zoo.FAMILIES)])
def test_logits_decoding_and_gradients_equal_one_process(size, names):
    results = ranks.run(size, compare, names)
    for name in names:
        shares, logits = zip(*(own[name] for own in results), strict=True)
        assert all(torch.equal(own, logits[0]) for own in logits), name
        assert max(shares) < 1 / size + 0.2, (name, shares)
