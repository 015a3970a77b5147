"""A long text is encoded in pieces, to the ids that it has as a whole."""

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

import boostr
import tiny
from boostr.data import encoding
from boostr.quant import calibration
from boostr.training.data import Examples
from boostr.training.options import resolve

WORDS = ["the", "then", " ", "  ", "\n", "\n\n", ".", "12", "日本", "</s>"]


@pytest.fixture(autouse=True)
def _short_pieces(monkeypatch):
    monkeypatch.setattr(encoding, "_PIECE", 40)
    monkeypatch.setattr(encoding, "_MARGIN", 20)


@pytest.fixture(
    scope="module",
    params=[pre_tokenizers.ByteLevel(), pre_tokenizers.Metaspace(prepend_scheme="first")],
    ids=["bytes", "metaspace"],
)
def tokenizer(request):
    """One with merges, which puts a token at each end of a text."""
    core = Tokenizer(models.BPE(unk_token="<unk>"))
    core.pre_tokenizer = request.param
    trainer = trainers.BpeTrainer(special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    core.train_from_iterator([a + b for a in [*WORDS, "a0"] for b in WORDS], trainer)
    ends = [("<s>", 1), ("</s>", 2)]
    core.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>"
    )


@given(st.lists(st.sampled_from(WORDS), min_size=50, max_size=150), st.booleans())
def test_the_pieces_have_the_ids_of_the_whole(tokenizer, words, start):
    parts = [word + " the" * (number % 4 == 3) for number, word in enumerate(words)]
    want = tokenizer.encode("".join(parts), add_special_tokens=start)
    pieces = list(encoding.encode_pieces(tokenizer, parts, start=start))
    assert len(pieces) > 1 and [token for piece in pieces for token in piece] == want
    assert encoding.encode_text(tokenizer, "".join(parts), start=start) == want


def test_text_without_spaces_is_cut_between_tokens(tokenizer):
    text = "日本.then</s>12" * 40
    assert encoding.encode_text(tokenizer, text, start=True) == tokenizer.encode(text)
    with pytest.raises(ValueError, match=f"at character {len(text)}"):
        encoding.encode_text(tokenizer, text + "\ud800")


@pytest.mark.filterwarnings("ignore:.*(several thousand|cut short)")
@pytest.mark.parametrize(
    "read",
    [
        lambda model, path: Examples(model, path, resolve({})).all(),
        lambda model, path: Examples(
            model, [{"prompt": "a", "completion": path.read_text()}], resolve({})
        ).all(),
        lambda model, path: calibration.documents_of(model, path, False),
        lambda model, path: boostr.perplexity(model, path.read_text()),
    ],
    ids=["text", "answer", "calibration", "perplexity"],
)
def test_no_reader_gives_the_tokenizer_a_long_text(read, tmp_path, monkeypatch):
    def encode(text, **options):
        lengths.append(len(text))
        return real(text, **options)

    model, lengths = tiny.talker(), []
    real = model.tokenizer.encode
    monkeypatch.setattr(model.tokenizer, "encode", encode)
    (tmp_path / "a.txt").write_text("one line " * 100)
    read(model, tmp_path / "a.txt")
    assert max(lengths) <= 100 and sum(lengths) >= 900


@pytest.mark.filterwarnings("ignore:.*several thousand")
def test_calibration_reads_only_the_start_of_a_text(tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "_MAX_READ", 100)
    (tmp_path / "a.txt").write_bytes(b"word\n" * 100 + b"\xff")
    model = tiny.talker()
    want = model.tokenizer.encode("word\n" * 100)[:100]
    assert calibration.documents_of(model, tmp_path / "a.txt", False) == [want]
    with pytest.raises(boostr.DataError, match=r"^\S+a.txt, line 101: this is not UTF-8"):
        Examples(model, tmp_path / "a.txt", resolve({})).all()
