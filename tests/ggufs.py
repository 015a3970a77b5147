"""Tiny models that GGUF can hold, and llama.cpp's programs, which are the oracle.

Those are looked for in $LLAMA_CPP_BIN, where they must then be, or else on the PATH.
"""

import functools
import json
import os
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as cuts

import boostr
import tiny

TEXT = (
    "It's 12345 o'clock;  WE'LL   see  2 caf\u00e9s,\n\n\tCamelCase/paths/\n  (x+=100)?!\r\n"
    "\u4e2d\u6587\u5b57 \u043f\u0440\u0438\u0432\u0435\u0442 \U0001f600\U0001f600 "
    "the quick brown fox jumps over the lazy dog, and then the other one.\n"
)
VOCAB, WINDOW = 400, 32
SPECIALS = ["<|begin|>", "<|stop|>", "<|im_end|>"]
_ATTENTION = dict(intermediate_size=96, num_attention_heads=4, num_key_value_heads=2)
_ATTENTION |= dict(max_position_embeddings=256, rms_norm_eps=1e-5)
_SIZES = {
    "qwen3": _ATTENTION | dict(head_dim=24),
    "mistral": _ATTENTION | dict(sliding_window=None),
    "mamba2": dict(num_heads=8, head_dim=16, n_groups=2, state_size=16, chunk_size=8),
}


def model(model_type="llama", dtype=None, **changes):
    """With norms and biases moved off their defaults."""
    config = dict(model_type=model_type, vocab_size=VOCAB, hidden_size=64, num_hidden_layers=2)
    config |= _SIZES.get(model_type, _ATTENTION) | changes
    made = boostr.from_config(config, tokenizer=byte_level())
    with torch.no_grad():
        for tensor in made.parameters():
            tensor.add_(torch.randn_like(tensor), alpha=0.8 / config["hidden_size"] ** 0.5)
    return made.to(dtype or torch.float32)


def byte_level(*steps, gpt2=False, whole_words=False, nfc=False, bos=False):
    """Its merges cross every boundary, so that a wrong cut shows. `steps` may be patterns."""
    core = Tokenizer.from_str(_trained("bytes"))
    core.model.ignore_merges = whole_words
    steps = [cuts.Split(Regex(s), "isolated") if isinstance(s, str) else s for s in steps]
    last = cuts.ByteLevel(add_prefix_space=False, use_regex=gpt2 or not steps)
    core.pre_tokenizer, core.decoder = cuts.Sequence([*steps, last]), decoders.ByteLevel()
    if nfc:
        core.normalizer = normalizers.NFC()
    if bos:
        first = [(SPECIALS[0], 0)]
        core.post_processor = processors.TemplateProcessing("<|begin|> $A", special_tokens=first)
    core.add_tokens(["<think>"])
    named = dict(bos_token=SPECIALS[0], eos_token=SPECIALS[1], chat_template=tiny.TEMPLATE)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **named)


def sentencepiece(*, as_in_transformers=False):
    """As converters make one: every way to cut a piece in two is a merge."""
    learnt = json.loads(_trained("characters"))["model"]["vocab"]
    pieces = [piece for piece in sorted(learnt, key=learnt.get) if piece != "\u2581"]
    whole = json.loads(tiny.tokenizer(pieces=pieces).backend_tokenizer.to_str())
    pairs = [[piece[:cut], piece[cut:]] for piece in pieces for cut in range(1, len(piece))]
    merges = whole["model"]["merges"] = [pair for pair in pairs if set(pair) <= learnt.keys()]
    if as_in_transformers:
        vocabulary = whole["model"]["vocab"]
        return transformers.LlamaTokenizer(vocabulary, list(map(tuple, merges)), add_bos_token=True)
    named = dict(bos_token="<s>", eos_token="</s>", unk_token="<unk>")
    core = Tokenizer.from_str(json.dumps(whole))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **named)


@functools.cache
def _trained(unit):
    core = Tokenizer(models.BPE())
    options = dict(vocab_size=VOCAB - tiny.FIRST_PIECE, max_token_length=5)
    if unit == "bytes":
        core.pre_tokenizer = cuts.ByteLevel(add_prefix_space=False, use_regex=False)
        options |= dict(vocab_size=VOCAB - 5, special_tokens=SPECIALS)
        options |= dict(initial_alphabet=cuts.ByteLevel.alphabet())
    else:
        core.normalizer = normalizers.Replace(" ", "\u2581")
    pieces = [TEXT[start : start + 6] for start in range(len(TEXT))]
    core.train_from_iterator(pieces, trainers.BpeTrainer(show_progress=False, **options))
    return core.to_str()


def saved(made, folder, name="model.gguf"):
    boostr.save(made, path := Path(folder, name))
    return path


def types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def edited(path, keys=(), tensors=lambda name, data, kind: (data, kind), extra=()):
    """A copy by the library's own reader and writer. A key or a tensor of None is left out."""
    reader, copy = gguf.GGUFReader(path), path.with_name(f"edited-{path.name}")
    held = {k: (f.contents(), *f.types) for k, f in reader.fields.items() if "GGUF." not in k}
    held |= {
        k: (v, gguf.GGUFValueType.get_type(0 if v is None else v)) for k, v in dict(keys).items()
    }
    writer = gguf.GGUFWriter(copy, held.pop("general.architecture")[0])
    for key, (value, *kinds) in held.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif value is not None:
            writer.add_key_value(key, value, *kinds)
    for tensor in reader.tensors:
        if made := tensors(tensor.name, tensor.data, tensor.tensor_type):
            writer.add_tensor(tensor.name, made[0], raw_dtype=made[1])
    for name, values in dict(extra).items():
        data, kind = values if isinstance(values, tuple) else (np.array(values, np.float32), None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return copy


def run(program, *arguments, stdin=None):
    folder = os.environ.get("LLAMA_CPP_BIN")
    if not (found := Path(folder, program) if folder else shutil.which(program)):
        pytest.skip(f"needs {program}, from llama.cpp")
    done = subprocess.run([found, *map(str, arguments)], capture_output=True, input=stdin)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout


def their_tokens(path, text):
    flags = "--ids", "--stdin", "--no-escape", "--log-disable"
    return json.loads(run("llama-tokenize", "-m", path, *flags, stdin=text.encode()))


def their_predictions(path):
    """Two windows of TEXT, and the log-probabilities for the tokens past the middle of each."""
    text, logits = path.with_suffix(".txt"), path.with_suffix(".logits")
    text.write_bytes(TEXT.encode() * 2)
    flags = (
        f"-c {WINDOW} -b {WINDOW} --chunks 2 -t 1 -ctk f32 -ctv f32 -fa off --no-warmup -fit off"
    )
    run("llama-perplexity", "-m", path, "-f", text, "--kl-divergence-base", logits, *flags.split())
    ids = np.fromfile(logits, np.int32, 2 * WINDOW, offset=20).reshape(2, WINDOW)
    rows = np.fromfile(logits, np.uint16, offset=20 + ids.nbytes).reshape(2, WINDOW // 2 - 1, -1)
    scales = rows[..., :4].copy().view(np.float32)  # a step and a least value, for 16-bit codes
    return torch.tensor(ids).long(), torch.tensor(rows[..., 4:] * scales[..., :1] + scales[..., 1:])


def gaps(made, path):
    """llama.cpp's largest error in a log-probability, and its perplexity's relative one."""
    ids, theirs = their_predictions(path)
    with torch.no_grad():
        ours = made(ids).logits[:, WINDOW // 2 : -1].float().log_softmax(-1)
    errors = theirs[..., : ours.shape[-1]] - ours.maximum(ours.amax(-1, keepdim=True) - 16)
    excess = errors.gather(2, ids[:, WINDOW // 2 + 1 :, None]).mean()
    return float(errors.abs().max()), abs(float(excess.expm1()))
