import math

import pytest
import torch

import boostr
import tiny
import zoo
from boostr.evaluation import fidelity

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.parametrize("family", tiny.CONFIGS)
@pytest.mark.parametrize("length", [2, 32, 33, 75])
def test_perplexity_is_transformers_over_separate_windows(family, length):
    theirs, ids = tiny.oracle(family), tiny.ids(length)
    windows = [part[None] for part in ids.split(32) if len(part) > 1]
    total = sum(theirs(part, labels=part).loss * (part.numel() - 1) for part in windows)
    want = math.exp(total / sum(part.numel() - 1 for part in windows))
    ours = tiny.twin(theirs).train()
    assert boostr.perplexity(ours, ids.tolist(), window=32) == pytest.approx(want, rel=1e-4)
    assert ours.training


@pytest.mark.parametrize("family", ["gemma3_text", "granite", "falcon_h1"])
def test_perplexity_is_of_the_logits_as_scaled_and_capped(family):
    model, ids = zoo.model(family), tiny.ids(1, 20)
    want = math.exp(model(ids, labels=ids).loss)
    assert boostr.perplexity(model, ids[0], window=32) == pytest.approx(want, rel=1e-4)


def test_a_text_is_raw_and_starts_as_the_tokenizer_starts_one():
    model = tiny.talker()
    assert boostr.perplexity(model, "Hello") == boostr.perplexity(
        model, model.tokenizer.encode("Hello")
    )


@pytest.mark.parametrize(
    ("text", "window", "error"),
    [
        ([1], 8, "at least 2"),
        ([1, 2], 1, "window"),
        ([1] * 600, 600, "context"),
        (["a"], 8, "string"),
    ],
)
def test_bad_input_is_refused(text, window, error):
    with pytest.raises((ValueError, TypeError), match=error):
        boostr.perplexity(tiny.model("llama"), text, window=window)


def test_a_comparison_covers_the_labelled_tokens(monkeypatch):
    monkeypatch.setattr(boostr.models.Decoder, "head_chunk_size", 64)
    exact, rounded = tiny.model("llama"), boostr.quantize(tiny.model("llama"), "int4")
    ids = tiny.ids(1, 200)
    found = fidelity.compare(
        rounded, exact, [(ids[0].tolist(), [-100] * 50 + ids[0, 50:].tolist())]
    )
    got, want = (model(ids).logits[0, 49:-1].log_softmax(1) for model in (rounded, exact))
    divergence = torch.nn.functional.kl_div(got, want, reduction="batchmean", log_target=True)
    assert found.kl_divergence == pytest.approx(float(divergence), rel=1e-4)
    assert found.top_token_agreement == pytest.approx(
        float((got.argmax(1) == want.argmax(1)).double().mean())
    )
    assert found.reference_loss == pytest.approx(-float(want.gather(1, ids[0, 50:, None]).mean()))
