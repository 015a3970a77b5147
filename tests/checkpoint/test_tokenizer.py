"""A tokenizer gives the ids of its tokenizer.json, wherever its files lie."""

import pytest
import tokenizers
import transformers
from huggingface_hub import hf_hub_download

import boostr
import ggufs
import tiny
import zoo

TEXT = "Steps:\n\n1. Add\n    2024 and\n\n\n  7"


@pytest.mark.hub
def test_gpt2_has_its_end_token():
    assert boostr.from_config(zoo.values("llama"), tokenizer="gpt2").tokenizer.eos_token_id == 50256


@pytest.mark.hub
def test_smollm2_keeps_its_rule_for_digits(smol, tmp_path):
    want = (
        tokenizers.Tokenizer.from_file(hf_hub_download(tiny.SMOL, "tokenizer.json"))
        .encode(TEXT)
        .ids
    )
    boostr.save(boostr.from_config(zoo.values("llama"), tokenizer=smol.tokenizer), tmp_path)
    saved = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert smol.tokenizer.encode(TEXT) == saved.encode(TEXT).ids == want
    for again in (
        boostr.load(tmp_path).tokenizer,
        transformers.AutoTokenizer.from_pretrained(tmp_path),
    ):
        assert (
            again.encode(TEXT) == want
            and again.special_tokens_map == smol.tokenizer.special_tokens_map
        )


@pytest.mark.parametrize("name", ["granite", "olmo2", "phi3"])
def test_an_adapters_tokenizer_gives_the_bases_ids(name, tmp_path):
    tokenizer = ggufs.byte_level(
        tokenizers.pre_tokenizers.Digits(individual_digits=True), gpt2=True
    )
    zoo.saved(tmp_path / "base", name)
    boostr.save_adapter(boostr.add_lora(boostr.load(tmp_path / "base")), tmp_path / "adapter")
    for folder in tmp_path / "base", tmp_path / "adapter":
        tokenizer.save_pretrained(folder)
        tiny.edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    text = "the 2024th  \n\n1 then"
    for folder in "base", "adapter":
        assert boostr.load(tmp_path / folder).tokenizer.encode(text) == tokenizer.encode(text)


def test_an_adapter_may_bring_only_a_template(tmp_path):
    boostr.save(tiny.talker(), tmp_path / "base")
    boostr.save_adapter(boostr.add_lora(boostr.load(tmp_path / "base")), tmp_path / "adapter")
    (tmp_path / "adapter/chat_template.jinja").write_text("new")
    assert boostr.load(tmp_path / "adapter").tokenizer.chat_template == "new"


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_serves_if_the_tokenizer_has_none(name, tmp_path):
    boostr.save(tiny.talker(template=None), tmp_path / "a")
    (tmp_path / "a" / name).write_text('{"chat_template": "theirs"}')
    boostr.save(boostr.load(tmp_path / "a"), tmp_path / "b")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "b").chat_template == "theirs"
    (tmp_path / "b" / name).write_text("not read")
    assert boostr.load(tmp_path / "b").tokenizer.chat_template == "theirs"
    (tmp_path / "a" / name).write_text('{"chat_template": 1}')
    with pytest.raises(boostr.CheckpointError, match=f"{name} is not text"):
        _ = boostr.load(tmp_path / "a").tokenizer
