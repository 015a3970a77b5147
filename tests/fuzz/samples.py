"""Small valid checkpoints, as {file name: content}, for the targets to spoil."""

import functools
import tempfile
import warnings
from pathlib import Path

import torch

import boostr
import ggufs
import gptqs
import tiny
import zoo

ROWS = tiny.rows(5, 7)
TRAINING = dict(steps=2, batch_size=1, eval_data=ROWS[:1], precision="fp32", progress=False)


def _sample(write):
    @functools.cache
    def cached(*args):
        with tempfile.TemporaryDirectory() as folder, torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            with warnings.catch_warnings(action="ignore"):
                write(Path(folder), *args)
            files = filter(Path.is_file, sorted(Path(folder).iterdir()))
            return {path.name: path.read_bytes() for path in files}

    return lambda *args: dict(cached(*args))


def small(name="llama"):
    return zoo.model(name, **({} if name == "mamba2" else zoo.shallow(name)))


@_sample
def checkpoint(folder, name="llama", quant=None):
    model = boostr.quantize(small(name), quant) if quant else small(name)
    boostr.save(model, folder, compact=True)  # its widths are no multiple of a group


@_sample
def gptq(folder, method):
    config = dict(quant_method=method, bits=4, group_size=32, sym=False, desc_act=method == "gptq")
    for path in [*gptqs.saved(folder, method, config).iterdir()]:
        path.rename(folder / path.name)


@_sample
def adapter(folder, name):
    targets = ["q_proj", "lm_head", "embed_tokens"] if name == "llama" else None
    boostr.save_adapter(boostr.add_lora(small(name), rank=2, targets=targets), folder)
    tiny.edit_json(folder / "adapter_config.json", base_model_name_or_path=None)
    (folder / "generation_config.json").unlink()


@_sample
def tokenizer(folder):
    tiny.tokenizer(template=tiny.TEMPLATE).save_pretrained(folder)


@_sample
def gguf(folder, name, quant):
    model = ggufs.model(name, num_hidden_layers=1, tie_word_embeddings=True)
    if name == "llama":
        model.tokenizer = ggufs.sentencepiece()
    ggufs.saved(boostr.quantize(model, quant) if quant else model, folder)


@_sample
def run(folder):
    boostr.finetune(small(), ROWS, folder, **TRAINING)
