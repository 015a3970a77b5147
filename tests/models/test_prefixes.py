import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
import zoo
from boostr.models import decoder
from tiny_configs import CONFIGS

PROMPT, OTHER = [*range(3, 22)], [3, 4, 5, 60, 61, 62]
DOCUMENTS = [*PROMPT, *range(30, 41)], [*PROMPT, 30, 50, 51], PROMPT, [*OTHER, 7], [*OTHER, 8, 9]
DISTINCT = 19 + 11 + 2 + 3 + 1 + 2


def packed(documents):
    ids = torch.tensor([[token for document in documents for token in document]])
    positions = torch.cat([torch.arange(len(document)) for document in documents])
    return dict(input_ids=ids, labels=ids, position_ids=positions, per_token=True)


@pytest.fixture
def read(monkeypatch):
    """How many tokens each pass embeds. A hook would count as a user's code."""
    counts, with_repeats = [], decoder.with_repeats

    def counted(out, step):
        counts.append(out.last_hidden_state.shape[1])
        return with_repeats(out, step)

    monkeypatch.setattr(decoder, "with_repeats", counted)
    return counts


def losses_alone(model, documents):
    """From the logits of each document, read in a pass of its own."""
    parts = []
    for ids in map(torch.tensor, documents):
        logits = model(ids[None]).logits[0, :-1]
        parts += (
            torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none"),
            torch.zeros(1),
        )
    return torch.cat(parts)[None]


@pytest.mark.parametrize("name", CONFIGS)
def test_shared_prefixes_change_no_loss_and_no_gradient(name, read):
    model = zoo.model(name).train()
    model.recompute = len(name) % 2 == 0

    def with_gradients(losses):
        total = losses[0] @ torch.linspace(-1, 1, losses.numel())
        return losses, torch.autograd.grad(total, [*model.parameters()], materialize_grads=True)

    want = with_gradients(losses_alone(model, DOCUMENTS))
    got = with_gradients(model(**packed(DOCUMENTS), share_prefixes=True).token_losses)
    tiny.assert_matches(got, want, 3e-4)
    assert read[-1] == DISTINCT


@settings(max_examples=15)
@given(st.lists(tiny.sentences(), min_size=1, max_size=5))
def test_any_documents_give_the_outputs_of_the_plain_pass(documents):
    torch.manual_seed(0)
    model, arguments = zoo.model("granitemoehybrid"), packed(documents)
    with torch.no_grad():
        want, got = (
            model(**arguments, output_hidden_states=True, share_prefixes=shares)
            for shares in (False, True)
        )
    for name in "token_losses", "hidden_states", "logits", "aux_loss":
        tiny.assert_matches(getattr(got, name), getattr(want, name))


def test_documents_that_rope_turns_differently_share_nothing(read):
    rope = dict(rope_type="dynamic", factor=4.0, rope_theta=100.0)
    model = zoo.model("llama", rope_parameters=rope, max_position_embeddings=24)
    got = model(**packed(DOCUMENTS), share_prefixes=True).token_losses
    assert read == [DISTINCT + 20]  # only the first is longer than 24
    tiny.assert_matches(got, losses_alone(model, DOCUMENTS))


def test_a_users_layer_sees_every_document_whole(read):
    class Shifted(torch.nn.Module):
        packable = True

        def forward(self, x, step):
            return x + x.roll(1, 1) * (step.positions > 0)[..., None]

    model = zoo.model("llama")
    model.layers[0].mlp = Shifted()
    got = model(**packed(DOCUMENTS), share_prefixes=True).token_losses
    assert read == [sum(map(len, DOCUMENTS))]
    tiny.assert_matches(got, losses_alone(model, DOCUMENTS))
