"""Batches, the engine and speculation run on graphs, and capture each shape only once."""

import contextlib
import itertools

import pytest
import torch

import boostr
import card
import mtp_zoo
import tiny
import zoo
from boostr import ops
from boostr.generation import runner, sampler
from boostr.generation.api import started
from boostr.generation.draft_policy import MODEL, NGRAMS, PLAIN, Plan, Policy
from boostr.generation.options import resolve
from boostr.generation.request import Request
from boostr.generation.scheduler import Scheduler
from boostr.generation.shared_runner import SharedRunner
from boostr.models import inputs
from boostr.ops import InvalidArgument
from boostr.ops.registry import Op
from boostr.runtime.cuda import recorder
from boostr.runtime.cuda.graph import Graph
from boostr.runtime.replay import Replay
from card import DEVICE

pytestmark = pytest.mark.usefixtures("no_grad")
EXACT = dict(ignore_eos=True, repetition_penalty=1.5)


def small(name, **changes):
    narrow = zoo.shallow(name)
    if name == "mamba2":
        narrow = dict(num_hidden_layers=1, hidden_size=16, num_heads=1, head_dim=32, n_groups=1)
    return card.copy_of(zoo.model(name, **narrow | changes)).eval()


def expected(model, prompt, **options):
    with ops.use_backend("reference"):
        return boostr.generate(card.copy_of(model), prompt, **options).tokens


@pytest.fixture
def captures(monkeypatch):
    """Gains the shape of the first input of each step that is captured, as one whole graph."""
    shapes, record = [], Replay._record

    def counted(replay, backend, step, given, *others):
        result = record(replay, backend, step, given, *others)
        if ops.context.requested_backend() != "reference":
            assert replay.obstacle is None
            [segment] = replay.recorded.segments
            assert isinstance(segment, recorder.GraphSegment)
            shapes.append(tuple(given[0].shape[:2]))
        return result

    monkeypatch.setattr(Replay, "_record", counted)
    monkeypatch.setattr("boostr.ops.cpu.memory.HAS_LAZY_PAGES", False)  # as on a GPU
    return shapes


@pytest.fixture
def quick(monkeypatch):
    """The interpreter would take minutes over a load, so there the graphs hold the references."""
    if not card.PRESENT:
        choose, kept = Op.choose, ("causal_conv1d",)  # whose reference needs the host for a mask
        monkeypatch.setattr(
            Op, "choose", lambda op, *a: choose(op, *a) if op.name in kept else None
        )


ONE_OF_EACH = [
    *("mixtral", "deepseek_v3", "gpt_oss", "gemma4_text", "qwen3_5_text", "nemotron_h", "lfm2"),
    "gpt2",
]


@pytest.mark.parametrize("name", zoo.FAMILIES if card.PRESENT else ONE_OF_EACH)
def test_a_step_and_a_draft_are_one_graph_each(name, captures):
    model = small(name)
    model(tiny.ids(2, 1).to(DEVICE), cache=model.new_cache(2, 4))
    with (cache := model.new_cache(1, 4)).tentative():
        model(tiny.ids(1, 2).to(DEVICE), cache=cache)
    cache.trim(0, 1)
    assert captures == [(2, 1), (1, 2), (1, 16)]


@pytest.mark.parametrize("quant", [None, "int4", "fp8"])
def test_a_graph_holds_references_and_their_writes(quant, captures, quick):
    model = small("deepseek_v3" if quant else "llama")
    model = boostr.quantize(model, quant) if quant else model
    model.kv_dtype = None if quant else "int8"
    cache, traces = model.new_cache(1, 4), []
    for ids in tiny.ids(2, 1, 1).to(DEVICE):
        with ops.use_backend("reference"):
            want = model(ids, cache=(twin := cache.fork())).logits
        with ops.trace() as calls:
            assert card.relative_error(model(ids, cache=cache).logits, want) < 1e-2
        traces.append(calls)
    for got, wanted in zip(cache.layers[0].tensors(), twin.layers[0].tensors(), strict=True):
        assert card.relative_error(got, wanted) < 1e-2
    assert len(captures) == cache.replay.steps == 1 and traces[0] == traces[1]


def test_a_reference_that_reads_a_value_runs_between_graphs(monkeypatch):
    def swiglu(gate, up):
        return torch.nn.functional.silu(gate) * up * (2 if gate.sum() > 0 else 1)

    monkeypatch.setattr("boostr.runtime.recording.is_foreign", lambda _: False)
    monkeypatch.setattr(ops.swiglu, "kernels", [])
    monkeypatch.setattr(ops.swiglu, "reference", swiglu)
    model, prompt = small("llama"), [1, 2]
    done = boostr.generate(model, prompt, max_new_tokens=5, **EXACT)
    assert done.tokens == expected(model, prompt, max_new_tokens=5, **EXACT)
    [cache] = model.cache_pool._caches.values()
    assert len(cache.replay.recorded.segments) == 3


@pytest.mark.parametrize("name", ["llama", "mamba2"])
def test_an_engine_captures_each_batch_size_once(name, captures, quick):
    model = small(name, **{"max_position_embeddings": 4096} if name == "llama" else {})
    scheduler = Scheduler(shared := SharedRunner(model, model, 8, 1 << 20))
    for lengths in (3, 9, 2, 5, 1, 7, 4, 6, 8, 2), (2, 600, 1, 3, 3, 5):
        asked = []
        for number, length in enumerate(lengths):
            options = EXACT | dict(max_new_tokens=3 + 5 * number % 17, seed=number)
            options |= dict(temperature=0.8, top_p=0.9) if number % 3 else {}
            request = Request(model, tiny.ids(length).tolist(), resolve(model, options))
            asked.append((request, options))
            scheduler.add(request)
            for _ in range(1 + number % 3):
                scheduler.step(trusted=True)
        while scheduler.busy:
            scheduler.step(trusted=True)
        shared.rest()
        for request, options in asked:
            assert request.error is None
            assert request.tokens == expected(model, request.prompt, **options)
    assert len(captures) == len(set(captures)) >= 3
    assert {rows for rows, _ in captures} <= {1, 2, 4, 6, 8}


def test_an_engines_thread_replays_rows_with_and_without_an_adapter(tmp_path, captures, quick):
    model, options = small("llama"), EXACT | dict(max_new_tokens=6)
    adapted = tiny.randomise_adapter(boostr.add_lora(card.copy_of(model), rank=4))
    boostr.save_adapter(adapted, tmp_path / "one")
    with boostr.Engine(model, max_rows=2, adapters={"one": tmp_path / "one"}) as engine:
        names = [None, "one", "one", None, "one"]
        handles = [engine.submit([5, 6], deltas=False, adapter=name, **options) for name in names]
        answers = [handle.results()[0].tokens for handle in handles]
    assert answers == [expected(adapted if name else model, [5, 6], **options) for name in names]
    assert captures and len(captures) == len(set(captures))


def test_calls_of_similar_sizes_share_a_graph(captures, quick, monkeypatch):
    model = small("llama")
    for length, tokens in (2, 3), (40, 9), (170, 4):
        boostr.generate(model, tiny.ids(length).tolist(), max_new_tokens=tokens, **EXACT)
    assert captures == [(1, 1)]

    def run_batch():
        budgets = {(5, 6): 3, (7,): 4, (8, 9, 1): 4, (2,): 7, (3, 4): 12}
        asked = [(p, EXACT | dict(max_new_tokens=count)) for p, count in budgets.items()]
        requests = [Request(model, [*p], resolve(model, options)) for p, options in asked]
        assert len([*Scheduler(runner.Runner(model, 8)).run(requests)]) == 5
        assert [r.tokens for r in requests] == [expected(model, p, **own) for p, own in asked]

    run_batch()
    assert captures == [(1, 1), (6, 1)]  # a few idle rows are cheaper than another graph
    monkeypatch.setattr(runner, "_CAPTURE_TOKENS", 1)
    for _ in range(2):
        run_batch()
        assert captures == [(1, 1), (6, 1), (2, 1)]


@pytest.mark.parametrize(
    ("name", "source"),
    [("llama", "n-grams"), ("mamba2", "model"), ("mistral", "model"), ("qwen3_5_text", "head")],
)
def test_speculation_captures_each_length_once(
    name, source, captures, quick, monkeypatch, tmp_path
):
    lengths = itertools.cycle([2, 4])

    def choose(policy, match, room, *_):
        if not policy._plain or not (match or policy.record):
            return PLAIN
        return Plan(next(lengths), MODEL if policy.record else NGRAMS)

    monkeypatch.setattr(Policy, "choose", choose)
    monkeypatch.setattr(runner.Runner, "_can_run_ahead", lambda *_: False)  # it skips some turns
    if source == "head":
        mtp_zoo.saved(tmp_path, name)
        model = boostr.load(tmp_path, device=DEVICE, dtype="float32")
    else:
        model = small(name, **{"sliding_window": 300} if name == "mistral" else {})
    drafts = small("mamba2" if name == "mistral" else "llama") if source == "model" else True
    prompt, options = [*range(tiny.VOCAB)], dict(max_new_tokens=14, ignore_eos=True)
    want, counts = expected(model, prompt, **options), []
    for _ in range(2):
        settings = resolve(model, options | dict(speculate=drafts))
        request, pieces = started(model, prompt, settings, trusted=True)
        list(pieces)
        assert request.tokens == want and request.drafted.total() > request.accepted.total()
        del request, pieces
        counts.append(len(captures))
    assert {(1, 1), (1, 2), (1, 4), (1, 16)} <= set(captures)  # the last is the rollback
    assert counts[0] == counts[1] <= {"n-grams": 4, "model": 5, "head": 8}[source]


@contextlib.contextmanager
def waiting_forbidden():
    """The sampler's own wait for its token is for an event, which torch does not count."""
    if card.PRESENT:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if card.PRESENT:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("options", [{}, dict(temperature=1, top_k=9, top_p=0.9, logprobs=True)])
def test_decoding_never_waits_to_check_the_samplers_ids(rows, options, quick, monkeypatch):
    model = small("llama")
    settings = resolve(model, EXACT | options | dict(max_new_tokens=9))
    scheduler = Scheduler(runner.Runner(model, 4 if rows > 1 else 1))
    requests = [Request(model, [1, 2 + row], settings) for row in range(rows)]
    for request in requests:
        scheduler.add(request)
    for _ in range(3):
        scheduler.step(trusted=True)
    if rows > 1:
        scheduler.cancel(requests.pop(0))
    monkeypatch.setattr(inputs, "checked_indices", lambda *_: pytest.fail("ids were read back"))
    with waiting_forbidden():
        for _ in range(3):
            scheduler.step(trusted=True)
    assert all(len(request.tokens) == 6 for request in requests)


@pytest.mark.parametrize("bad", [-1, tiny.VOCAB, 2**40])
def test_a_bad_id_is_an_error_that_leaves_the_device_usable(bad, quick):
    model, good = small("llama"), torch.tensor([[1], [2]], device=DEVICE)
    wrong, cache = torch.tensor([[1], [bad]], device=DEVICE), model.new_cache(2, 9)
    calls = [
        lambda: model(wrong),
        lambda: model(wrong.t()),
        lambda: model(wrong, cache=cache),
        lambda: model(good, labels=wrong),
        lambda: boostr.generate(model, [bad]),
        lambda: boostr.score(model, [1], [[bad]]),
    ]
    for steps in range(3):  # before the step is captured, and after
        for call in calls:
            with pytest.raises(ValueError, match=str(bad)):
                call()
        assert cache.lengths.tolist() == [steps] * 2
        assert model(good, cache=cache).logits.isfinite().all()
    with cache.tentative(), pytest.raises(InvalidArgument, match=str(bad)):
        model(wrong, cache=cache)


def test_a_compiled_model_refuses_a_bad_id_and_a_bad_label(quick):
    model = torch.compile(small("llama"), backend="aot_eager", fullgraph=True)
    good, wrong = torch.tensor([[[1, 2]], [[1, 555]]], device=DEVICE)
    assert model(good, labels=good).loss.isfinite()
    for name, ids, labels in ("input_ids", wrong, good), ("labels", good, wrong):
        with pytest.raises(InvalidArgument, match=f"{name}.*555"):
            model(ids, labels=labels)


@pytest.mark.parametrize("arg", ["position_ids", "logits_to_keep"])
def test_a_bad_position_is_an_error_compiled_or_not(arg, quick):
    model = small("gpt2")
    del model.layers[:]
    good, bad = card.on_card((torch.tensor([[1, 2]]), torch.tensor([0, 5555])))
    torch._dynamo.maybe_mark_dynamic(good, 1)  # as after a call with another length
    for run in model, torch.compile(model, backend="aot_eager", fullgraph=True):
        with pytest.raises(InvalidArgument, match=f"{arg}.*5555"):
            run(good, **{arg: bad})


@pytest.mark.parametrize("rows", [1, 2])
def test_a_head_that_is_wider_than_the_embedding_cannot_crash_it(rows, quick):
    model = small("llama", tie_word_embeddings=False)
    table = model.embed_tokens
    table.weight, table.num_embeddings = torch.nn.Parameter(table.weight[:50].clone()), 50

    def choose_late(module, args, logits):
        logits[..., 77 if next(steps) > 2 else 7] = 1e4

    steps = itertools.count()
    model.lm_head.register_forward_hook(choose_late)
    with pytest.raises(ValueError, match="77"):
        list(boostr.generate_batch(model, [[1, 2]] * rows, max_new_tokens=9, ignore_eos=True))


def test_a_hook_that_changes_the_samplers_ids_is_checked(quick):
    def spoil(module, args):
        if args[0].shape[1] == 1:
            args[0].fill_(555)

    (model := small("llama")).register_forward_pre_hook(spoil)
    with pytest.raises(ValueError, match="555"):
        boostr.generate(model, [1, 2], max_new_tokens=3, ignore_eos=True)


@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_logits_fail_the_request_and_give_no_id(temperature, monkeypatch):
    model, commit = small("llama"), sampler.Sample.commit

    def spoil(sample):
        commit(sample)
        if len(sample._requests[0].tokens) == 2:  # by now each step is started early
            model.norm.weight.fill_(torch.nan)

    monkeypatch.setattr(sampler.Sample, "commit", spoil)
    with pytest.raises(FloatingPointError, match="no token can be chosen"):
        boostr.generate(model, [1, 2], max_new_tokens=9, temperature=temperature, ignore_eos=True)
    assert torch.ones(1, device=DEVICE).item() == 1


@pytest.mark.gpu
def test_graphs_share_their_memory_and_take_turns_across_streams():
    model, ids = small("llama"), tiny.ids(4, 1).to(DEVICE)
    caches = [model.new_cache(rows, 99) for rows in (2, 3, 4)]
    for cache in caches:
        model(ids[: cache.batch_size], cache=cache)
    graphs = [cache.replay.recorded.segments[0]._run._graph for cache in caches]
    assert len({graph.pool() for graph in graphs}) == 1
    twins, streams = [cache.fork() for cache in caches], [torch.cuda.Stream() for _ in caches]
    torch.cuda.synchronize()
    for _ in range(20):
        got = []
        for cache, stream in zip(caches, streams, strict=True):
            with torch.cuda.stream(stream):
                got.append(model(ids[: cache.batch_size], cache=cache).logits)
        torch.cuda.synchronize()
        for logits, twin in zip(got, twins, strict=True):
            assert card.relative_error(logits, model(ids[: len(logits)], cache=twin).logits) < 1e-4
    assert [cache.replay.steps for cache in caches] == [20] * 3


@pytest.mark.gpu
def test_a_graph_can_be_captured_after_all_others_have_gone():
    model, ids = small("llama"), tiny.ids(2, 1).to(DEVICE)
    for _ in range(3):
        cache = model.new_cache(2, 9)
        for _ in range(2):
            model(ids, cache=cache)
        assert (cache.replay.steps, cache.replay.obstacle) == (1, None)
        del cache


@pytest.mark.gpu
def test_a_capture_that_fails_harms_no_other_graph():
    def adder(amount):
        return Graph(lambda: total.copy_(total @ identity + amount), DEVICE)

    total, identity = torch.zeros(8, 8, device=DEVICE), torch.eye(8, device=DEVICE)
    total @ identity  # cuBLAS cannot start up during a capture
    before = adder(1)
    with pytest.raises(torch.OutOfMemoryError):
        Graph(lambda: (total @ identity).new_empty(1 << 40), DEVICE)()
    after = adder(2)
    before()
    del before
    torch.cuda.empty_cache()
    after()
    assert total.eq(3).all()
