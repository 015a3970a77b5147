"""New tokens in adapters, checkpoints and GGUF files, against peft, transformers and llama.cpp."""

import peft
import pytest
import torch
import transformers

import boostr
import ggufs
import tiny
import zoo
from boostr.checkpoint.adapter_loading import apply_adapter, read_adapter
from boostr.checkpoint.source import open_source
from boostr.lora import surgery
from boostr.quant.schemes import FP8, Scheme
from boostr.quant.surgery import swap_in
from boostr.quant.weights import give_memory, new_weight

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
NEW, FIRST = ["<a>", "<b>", "wibble"], tiny.FIRST_PIECE
IDS = torch.tensor([[5, FIRST, 9, FIRST + 2, FIRST + 1, 70, FIRST, 2]])
ROWS = [{"text": "x<a>y<b> wibble"}, {"text": "<b><b>z"}]
TIED = dict(tie_word_embeddings=True)


def save_base(folder, name="llama", spare=0, **changes):
    if "vocab_size_per_layer_input" in zoo.values(name):
        changes["vocab_size_per_layer_input"] = FIRST + spare
    zoo.saved(folder / "base", name, vocab_size=FIRST + spare, **changes)
    tiny.tokenizer().save_pretrained(folder / "base")
    return folder / "base"


def extended(base, lora=True, **options):
    model = boostr.add_tokens(boostr.load(base, **options), ["</s>", *NEW])
    return tiny.randomise_adapter(boostr.add_lora(model, rank=2) if lora else model)


def resized_base(base, size):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(base)
    theirs.resize_token_embeddings(size, mean_resizing=False)
    return theirs


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {}),
        ("llama", dict(TIED, spare=9)),
        ("gemma4_text", {}),
        ("gpt2", {}),
        ("nemotron_h", TIED),
    ],
)
def test_to_peft_and_transformers(tmp_path, name, changes, lora, no_grad):
    model = extended(base := save_base(tmp_path, name, **changes), lora)
    want = model(IDS).logits
    boostr.save_adapter(model, tmp_path / "adapter")
    boostr.save(model, tmp_path / "merged")
    assert not (tmp_path / "adapter/boostr_base").exists()
    again = boostr.load(tmp_path / "adapter")
    torch.testing.assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert [p.requires_grad for p in again.parameters()] == [
        p.requires_grad for p in model.parameters()
    ]
    assert again.tokenizer.convert_tokens_to_ids(NEW) == [FIRST, FIRST + 1, FIRST + 2]
    theirs = resized_base(base, want.shape[-1])
    theirs = peft.PeftModel.from_pretrained(theirs, tmp_path / "adapter")
    for other in theirs, zoo.reopened(tmp_path / "merged"), boostr.merge_lora(model):
        tiny.assert_matches(other(IDS).logits, want)
    assert surgery.is_tied(model) == surgery.is_tied(again)


def test_peft_can_resize_the_base_by_itself(tmp_path, no_grad):
    boostr.save_adapter(model := extended(save_base(tmp_path)), tmp_path / "adapter")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    tiny.assert_matches(theirs(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("lora", [False, True])
def test_pefts_rows_load_without_its_copies_of_the_tables(tmp_path, tied, lora, no_grad):
    base, ids = save_base(tmp_path, tie_word_embeddings=tied), [FIRST + 2, 9, FIRST, FIRST + 1]
    tables = ["embed_tokens"] if tied else ["embed_tokens", "lm_head"]
    config = peft.TrainableTokensConfig(token_indices=ids, target_modules=tables)
    if lora:
        config = peft.LoraConfig(trainable_token_indices=dict.fromkeys(tables, ids))
    theirs = peft.get_peft_model(resized_base(base, FIRST + 3), config)
    for parameter in theirs.parameters():
        parameter += parameter.requires_grad * torch.randn_like(parameter) / 10
    theirs.save_pretrained(tmp_path / "adapter")
    ours = boostr.load(tmp_path / "adapter")
    tiny.assert_matches(ours(IDS).logits, theirs(IDS).logits)
    assert ours.lm_head.lora_rows.requires_grad and not ours.metadata.adapter_extras


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_a_table_that_trains_whole_is_saved_too(tmp_path, tied, lora, no_grad):
    model = extended(base := save_base(tmp_path, tie_word_embeddings=tied), lora)
    model.embed_tokens.weight.add_(0.1).requires_grad_()
    boostr.save_adapter(model, tmp_path / "adapter")
    theirs = peft.PeftModel.from_pretrained(resized_base(base, FIRST + 3), tmp_path / "adapter")
    for other in theirs, boostr.load(tmp_path / "adapter"):
        tiny.assert_matches(other(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("quant", ["int4", "fp8", "Q4_K_M"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_quantised_tables_keep_their_codes(tmp_path, quant, when, no_grad):
    base = save_base(tmp_path, hidden_size=256, **TIED)
    plain = boostr.load(base, quant=quant).embed_tokens.weight
    if when == "before":
        model = extended(base, False, quant=quant)
    else:
        model = boostr.quantize(extended(base, False), quant)
    want = model(IDS).logits
    boostr.save_adapter(model, tmp_path / "adapter")
    assert not (tmp_path / "adapter/boostr_base").exists()
    tiny.assert_matches(boostr.load(tmp_path / "adapter")(IDS).logits, want, 0)
    boostr.save(model, tmp_path / "merged", compact=True)
    for merged in boostr.load(tmp_path / "merged"), boostr.merge_lora(model):
        table = merged.embed_tokens.weight
        assert table.scheme == plain.scheme and merged.lm_head.weight is table
        assert torch.equal(table.dequantize()[3:FIRST], plain.dequantize()[3:])
        assert (merged(IDS).logits - want).norm() < 0.15 * want.norm()


@pytest.mark.parametrize(("tokenizer", "quant"), [("byte_level", "int8"), ("sentencepiece", None)])
def test_from_gguf_to_gguf(tmp_path, tokenizer, quant, no_grad):
    model = ggufs.model(vocab_size=ggufs.VOCAB + 1, **TIED)
    model.tokenizer = getattr(ggufs, tokenizer)()
    first = ggufs.saved(boostr.quantize(model, quant) if quant else model, tmp_path, "first.gguf")
    model = boostr.add_tokens(boostr.load(first), NEW, end_token="<|done|>")
    boostr.save_adapter(tiny.randomise_adapter(model), tmp_path / "adapter")
    assert not (tmp_path / "adapter/boostr_base").exists()
    again = boostr.load(path := ggufs.saved(boostr.load(tmp_path / "adapter"), tmp_path))
    text = "the<a> a wibble of <b><|done|>"
    ids = model.tokenizer.encode(text)
    assert again.tokenizer.encode(text) == ids and again.tokenizer.eos_token_id == ids[-1]
    got, want = (one(torch.tensor([ids])).logits for one in (again, model))
    assert (got - want).norm() < (0.03 if quant else 1e-5) * want.norm()
    assert ggufs.their_tokens(path, text) == ids


@pytest.mark.parametrize("kind", ["alone", "lora", "full"])
def test_a_run_resumes_exactly(tmp_path, kind):
    base = save_base(tmp_path, **TIED)

    def run(folder, **options):
        torch.manual_seed(0)
        model = extended(base, kind == "lora")
        model.requires_grad_() if kind == "full" else None
        result = boostr.finetune(model, ROWS, tmp_path / folder, steps=4, batch_size=1, **options)
        return model, result.losses

    def interrupt(metrics):
        if metrics["step"] == 2:
            raise KeyError

    model, losses = run("whole")
    with pytest.raises(KeyError):
        run("parts", on_step=interrupt)
    assert run("parts", resume=True)[1] == losses
    assert (tmp_path / "parts/config.json").exists() == (kind == "full")
    tiny.assert_matches(boostr.load(tmp_path / "parts")(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("lora", [False, True])
def test_an_engine_serves_them_only_as_the_model(tmp_path, lora):
    boostr.save_adapter(model := extended(base := save_base(tmp_path), lora), tmp_path / "adapter")
    with pytest.raises(boostr.CheckpointError, match=r"adds tokens.*Serve it alone"):
        boostr.Engine(boostr.load(base), adapters={"a": tmp_path / "adapter"})
    options = dict(max_new_tokens=6, temperature=0)
    with boostr.Engine(model) as engine:
        got = engine.generate("<a>wibble", **options)
    assert got.text == boostr.generate(model, "<a>wibble", **options).text


def test_rows_load_onto_a_head_with_one_scale_and_merge(tmp_path, no_grad):
    base = save_base(tmp_path, spare=9)
    boostr.save_adapter(extended(base), tmp_path / "adapter")
    model = boostr.load(base)
    weight = new_weight((floats := model.lm_head.weight).shape, Scheme("fp8", "tensor"))
    give_memory([weight], torch.float32, floats.device)
    weight.codes.copy_((floats * 64).to(FP8).view(weight.codes.dtype))
    weight.scales.fill_(1 / 64)
    swap_in(model, {floats: weight})
    apply_adapter(model, read_adapter(open_source(tmp_path / "adapter")))
    want = model(IDS).logits
    tiny.assert_matches(boostr.merge_lora(model)(IDS).logits, want)
