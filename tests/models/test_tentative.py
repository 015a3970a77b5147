"""Tentative passes give what decode steps would, and `trim` undoes them token by token."""

import pickle
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import boostr
import tiny
import zoo
from boostr import ops
from boostr.models import layers
from boostr.models.state import State

pytestmark = pytest.mark.usefixtures("no_grad")


def draft(model, cache, ids, mask=None, **options):
    with cache.tentative():
        return model(ids, mask, cache=cache, **options).logits


def one_by_one(model, cache, ids):
    return torch.cat([model(token, cache=cache).logits for token in ids.split(1, 1)], 1)


def assert_same(cache, other, compare=torch.equal):
    assert torch.equal(cache.lengths, other.lengths)
    assert cache.histories == other.histories
    for ours, theirs in zip(cache.layers, other.layers, strict=True):
        for a, b in zip(ours.tensors(), theirs.tensors(), strict=True):
            assert compare(a, b)


def is_close(a, b):
    return torch.allclose(a, b, atol=1e-4, rtol=1e-4)


def assert_drafts_exactly(model, prompt=1, length=6, accepted=(2, 6, 0, 5)):
    """Returns the cache. The test configs' windows are shorter than a draft."""
    cache = model.new_cache(1, prompt + sum(accepted) + length)
    model(tiny.ids(1, prompt), cache=cache)
    plain = cache.fork()
    for count in accepted:
        ids = tiny.ids(1, length)
        logits = draft(model, cache, ids)
        cache.trim(0, plain.length() + count)
        if count:
            assert torch.equal(logits[:, :count], one_by_one(model, plain, ids[:, :count]))
        assert_same(cache, plain)
    assert cache.rolls_back and cache.drafts_exactly
    return cache


@pytest.mark.parametrize("name", zoo.CONFIGS)
def test_every_family_drafts_and_rolls_back_to_the_bit(name):
    tentative = assert_drafts_exactly(zoo.model(name))._tentative
    assert all(len(shape.replay.recorded.segments) == 1 for shape in tentative.shapes.values())
    assert sum(shape.replay.steps for shape in tentative.shapes.values()) >= 2
    assert tentative._rollbacks[0][1].steps


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *(("mixtral", form) for form in ("bf16", "int8 cache", *tiny.QUANTS)),
        *(("deepseek_v3", form) for form in ("bf16", "int8")),
        *((name, "bf16") for name in ("falcon_h1", "qwen3_next", "gpt_oss")),
        ("gemma4_text", "int8 cache"),
    ],
)
def test_so_do_other_formats(name, form):
    aligned = dict(kv_lora_rank=64, qk_nope_head_dim=32, v_head_dim=32)  # for the one-token product
    model = zoo.model(name, **aligned if name == "deepseek_v3" else {})
    if form == "int8 cache":
        model.kv_dtype = "int8"
    else:
        model = model.bfloat16() if form == "bf16" else boostr.quantize(model, form)
    assert_drafts_exactly(model, length=16, accepted=(13, 3))


def test_a_ring_wraps_within_a_pass():
    assert_drafts_exactly(zoo.model("gemma4_text", sliding_window=20), 9, 8, (3, 3, 4, 8, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
@given(
    st.sampled_from([1, 20, 55, 120, 250, 505, 4090]),
    st.sampled_from([(1, 1), (3, 3), (2, 4), (1, 8)]),
    st.integers(2, 16),
)
@settings(max_examples=20)
def test_a_query_does_not_depend_on_the_others(dtype, start, sizes, length):
    from boostr.ops.int8_cache import int8_attention

    (groups, sharing), total = sizes, start + length
    q, (k, v) = torch.randn(1, groups * sharing, length, 64), torch.randn(2, 1, groups, total, 64)
    if dtype == torch.int8:
        attend = int8_attention
        stored = (k * 30).to(dtype), (v * 30).to(dtype), *torch.rand(2, 1, groups, total) / 30
    else:
        attend, q, stored = ops.attention, q.to(dtype), (k.to(dtype), v.to(dtype))
    spans = torch.tensor([[[0, end + 1] for end in range(start, total)]])
    alone = [attend(q[:, :, [s]], *stored, spans=spans[:, [s]]) for s in range(length)]
    assert torch.equal(attend(q, *stored, spans=spans), torch.cat(alone, 2))


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_rope_scales_each_token_as_if_it_came_alone(kind):
    rope = dict(rope_type=kind, rope_theta=1e4, factor=4.0)
    if kind == "longrope":
        factors = dict(short_factor=[1.0] * 4, long_factor=[3.0] * 4)
        rope |= dict(original_max_position_embeddings=5, **factors)
    model = zoo.model("llama", rope_parameters=rope, max_position_embeddings=5, head_dim=8)
    assert_drafts_exactly(model)


_MASKS = st.lists(st.lists(st.booleans(), min_size=4, max_size=4), min_size=2, max_size=2)
_EDITS = st.sampled_from(["trim", "trim", "postpone", "fork", "swap", "reset", "pickle", "mark"])
_ROUND = st.tuples(_MASKS, st.lists(st.tuples(_EDITS, st.integers(0, 1), st.integers(0, 4))))


@pytest.mark.parametrize("name", ["hybrid", "gemma4_text", "olmo_hybrid"])
def test_any_sequence_of_drafts_and_edits_leaves_what_a_fresh_cache_would_hold(name):
    model = tiny.hybrid() if name == "hybrid" else zoo.model(name)
    kept = model.new_cache(2, 24)

    @given(st.lists(_ROUND, min_size=2, max_size=5))
    @settings(max_examples=12)
    def run(rounds):
        cache, rows = kept, [[], []]
        cache.reset()
        for mask, edits in rounds:
            ids, mask, starts = tiny.ids(2, 4), torch.tensor(mask), dict(enumerate(map(len, rows)))
            draft(model, cache, ids, mask)
            rows = [
                row + new[real].tolist() for row, new, real in zip(rows, ids, mask, strict=True)
            ]
            for edit, row, count in edits[:4]:
                if edit in ("trim", "postpone") and row in starts:
                    rows[row] = rows[row][: starts[row] + count]
                    if edit == "trim" or not cache.postpone_trim(row, len(rows[row])):
                        cache.trim(row, len(rows[row]))
                    if not rows[row]:
                        del starts[row]
                elif edit in ("fork", "pickle"):
                    cache = cache.fork() if edit == "fork" else pickle.loads(pickle.dumps(cache))
                    starts = {}
                elif edit == "swap":
                    cache.reorder_rows([1, 0])
                    rows, starts = rows[::-1], {}
                elif edit == "reset":
                    cache.reset_row(row)
                    rows[row], _ = [], starts.pop(row, None)
                elif edit == "mark":
                    cache.mark(row)
        for number, row in enumerate(rows):
            got, fresh = cache.select([number]), model.new_cache(1, 24)
            if row:
                model(torch.tensor([row]), cache=fresh)
            assert got.known_ids() == row
            got.histories = fresh.histories
            assert_same(got, fresh, is_close)

    run()


def test_a_postponed_trim_can_move_forward_until_the_cache_is_used():
    model, ids = tiny.hybrid(), tiny.ids(1, 9)
    cache = model.new_cache(1, 12)
    model(ids[:, :2], cache=cache)
    draft(model, cache, ids[:, 2:8])
    for length in 3, 8, 2, 5:
        assert cache.postpone_trim(0, length) and cache.known_ids() == ids[0, :length].tolist()
    assert not cache.postpone_trim(0, 1) and not cache.postpone_trim(0, 9)
    tiny.assert_matches(model(ids[:, 5:], cache=cache).logits, model(ids).logits[:, 5:])
    assert not cache.postpone_trim(0, 6) and not cache.can_trim(0, 6)


def test_a_row_that_was_overwritten_forgets_its_draft():
    model = tiny.model("mamba2")
    cache = model.new_cache(2, 9)
    draft(model, cache, tiny.ids(2, 5))
    cache.copy_row(0, cache, 1)
    assert not cache.can_trim(0, 3) and cache.can_trim(1, 3) and not cache.fork().can_trim(1, 3)


def test_it_works_op_by_op_and_after_the_weights_are_replaced(backend):
    model, ids = tiny.hybrid(), tiny.ids(1, 9)
    cache = model.new_cache(1, 12)
    for options in {}, {}, {"output_hidden_states": True}:
        model.load_state_dict({n: t * 1.1 for n, t in model.state_dict().items()}, assign=True)
        cache.reset()
        with torch.enable_grad():
            model(ids[:, :2], cache=cache)
            draft(model, cache, ids[:, 2:8], **options)
        cache.trim(0, 4)
        tiny.assert_matches(model(ids[:, 4:], cache=cache).logits, model(ids).logits[:, 4:])
    assert cache.drafts_exactly == (backend == "cpu")


@dataclass(eq=False)
class Sum(State):
    conv: torch.Tensor


class Summing(layers.Mixer):
    def __init__(self, dim, kind):
        super().__init__()
        self.dim, self.kind = dim, kind

    def new_state(self, batch, max_length, dtype):
        return self.kind(torch.empty(batch, 1, self.dim, dtype=dtype))

    def forward(self, x, step, state):
        sums = x.cumsum(1) + (0 if state is None else state.conv)
        if state is not None:
            state.conv.copy_(sums[:, -1:])
        return sums


@pytest.mark.parametrize("kind", [Sum, layers.short_conv.ConvState])
def test_a_users_recurrence_goes_back_only_to_the_start(kind):
    model, ids = tiny.hybrid(), tiny.ids(1, 9)
    model.layers.append(layers.Block(layers.Branch(sum=Summing(model.config.hidden_size, kind))))
    cache = model.new_cache(1, 20)
    assert cache.rolls_back == (kind is not Sum)
    model(ids[:, :3], cache=cache)
    for _ in range(2):
        draft(model, cache, tiny.ids(1, 5))
        assert not cache.rolls_back and not cache.drafts_exactly and cache.nearest_trim(0, 7) == 3
        cache.trim(0, 3)
    tiny.assert_matches(model(ids[:, 3:], cache=cache).logits, model(ids).logits[:, 3:])


class Wrapper(torch.nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block, self.skips = block, [False]

    def forward(self, x, step, state):
        return x if self.skips[0] else self.block(x, step, state)


@pytest.mark.parametrize("name", ["falcon_h1", "gemma4_text", "qwen3_next"])
def test_hooks_and_wrapped_blocks_roll_back_too(name):
    model = zoo.model(name)
    for number, block in enumerate(model.layers):
        for layer in block.children():
            layer.register_forward_hook(lambda layer, args, out: out * 2)
        if number % 2 == 0:
            model.layers[number] = Wrapper(block)
    assert_drafts_exactly(model, accepted=(4, 2, 3, 1))


def test_a_skipped_layer_is_not_rolled_back_with_the_inputs_of_an_earlier_pass():
    model = tiny.model("mamba2")
    model.layers[0] = Wrapper(model.layers[0])
    cache = model.new_cache(1, 20)
    for skips in False, False, True:
        model.layers[0].skips[0] = skips
        draft(model, cache, tiny.ids(1, 4))
        assert cache.can_trim(0, cache.length() - 1) != skips


def test_a_pass_that_is_too_long_changes_nothing():
    model = tiny.model("mamba2")
    cache = model.new_cache(1, 18)
    draft(model, cache, tiny.ids(1, 4))
    for length, message in (17, "at most 16 tokens"), (15, "room for 19"):
        with pytest.raises(ops.InvalidArgument, match=message):
            draft(model, cache, tiny.ids(1, length))
    assert cache.length() == 4 and cache.can_trim(0, 2)
