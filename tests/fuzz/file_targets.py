"""Each spoils one kind of file. boostr must then refuse it by name, or give a model that runs."""

import contextlib
import io
import json
import struct
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load, save

import boostr
import zoo
from boostr.checkpoint.gguf.header import read_header
from boostr.checkpoint.source import open_source
from boostr.models.config import key_types
from boostr.models.generation_config import GENERATION_KEYS
from boostr.models.registry import find_family
from fuzz import samples
from fuzz.mutations import (
    FLOATS,
    INTEGERS,
    PATTERNS,
    TEXTS,
    Choices,
    changed_bytes,
    changed_json,
    changed_object,
    changed_tensors,
)

WEIGHTS = "model.safetensors"
_ROPES = [
    dict(rope_type="linear", factor=2.0),
    dict(type="dynamic", factor=2.0, rope_theta=10.0),
    dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0),
    dict(rope_type="yarn", factor=4.0, beta_fast=32.0, beta_slow=1.0, rope_theta=100.0),
    dict(rope_type="yarn", mscale=1.0, mscale_all_dim=1.0, original_max_position_embeddings=8),
    dict(rope_type="longrope", short_factor=[1.0] * 4, long_factor=[2.0] * 4, attention_factor=1.0),
]
_OTHER_KEYS = {
    **dict.fromkeys(("rope_scaling", "rope_parameters"), _ROPES),
    **dict.fromkeys(("rope_theta", "partial_rotary_factor", "expand", "torch_dtype"), ()),
    "quantization_config": [dict(quant_method="fp8", weight_block_size=[4, 4])],
    "model_type": [*zoo.FAMILIES, "gemma3"],
}
_ORIGINAL_MAMBA = dict(d_model=32, n_layer=2, ssm_cfg=dict(layer="Mamba2", d_state=12, headdim=8))
_MULTIMODAL = dict(model_type="gemma3", text_config=zoo.values("gemma3_text"))


def config(data):
    choices = Choices(data)
    values = choices.among([*map(zoo.values, zoo.CONFIGS), _ORIGINAL_MAMBA, _MULTIMODAL])
    known = _config_keys(values.get("model_type", "mamba2"))
    with _refusable(
        {"config.json": changed_json(choices, json.dumps(values).encode(), known)}
    ) as f:
        made = boostr.from_config(f, device="meta").config
        assert made.context_length is None or made.context_length > 0
        assert made.to_dict()["model_type"]


def config_with_weights(data):
    choices = Choices(data)
    files = samples.checkpoint(name := choices.among(zoo.FAMILIES))
    files["config.json"] = changed_json(choices, files["config.json"], _config_keys(name))
    _load_and_run(files)


def generation_config(data):
    choices = Choices(data)
    files = samples.checkpoint() | samples.tokenizer()
    good = b'{"do_sample": true, "top_k": 5, "eos_token_id": [2, 3]}'
    files["generation_config.json"] = changed_json(choices, good, dict.fromkeys(GENERATION_KEYS))
    _load_and_run(files)


def safetensors(data):
    choices = Choices(data)
    files = samples.checkpoint(choices.among(["llama", "mixtral", "granitemoehybrid"]))
    files[WEIGHTS] = _changed_safetensors(choices, files[WEIGHTS])
    _load_and_run(files, quant=choices.among([None, None, "int4", "fp8"]))


def gptq(data):
    choices = Choices(data)
    files = samples.gptq(choices.among(["gptq", "awq"]))
    if choices.below(2):
        values = json.loads(files["config.json"])
        known = dict(group_size=INTEGERS, bits=[2, 3, 8], dynamic=[{"+:": {"bits": 8}}], meta=None)
        known |= dict(quant_method=["auto-round", "awq"], packing_format=None, version=None)
        values["quantization_config"] = changed_object(
            choices, values["quantization_config"], known
        )
        files["config.json"] = json.dumps(values).encode()
    if choices.below(2):
        files[WEIGHTS] = _saved(changed_tensors(choices, load(files[WEIGHTS])))
    _load_and_run(files)


def quantized(data):
    choices = Choices(data)
    name = choices.among(["llama", "mixtral", "granitemoehybrid"])
    files = samples.checkpoint(name, choices.among(["int4", "int8", "fp8"]))
    if choices.below(2):
        values = json.loads(files["config.json"])
        groups = values["quantization_config"]["config_groups"]
        group = groups[key := choices.among(groups)]
        match choices.below(3):
            case 0:
                groups[key] = changed_object(
                    choices, group, {"targets": [[f"re:{p}"] for p in PATTERNS]}
                )
            case 1:
                known = dict(strategy=["tensor", "channel", "group", "block"], group_size=INTEGERS)
                known |= dict(block_structure=[[4, 4], "4x4"], actorder=None)
                group["weights"] = changed_object(choices, group["weights"], known)
            case 2:
                values["quantization_config"] = changed_object(
                    choices, values["quantization_config"]
                )
        files["config.json"] = json.dumps(values).encode()
    if choices.below(2):
        files[WEIGHTS] = _saved(changed_tensors(choices, load(files[WEIGHTS])))
    _load_and_run(files)


def index(data):
    choices, files = Choices(data), samples.checkpoint()
    tensors = sorted(load(files.pop(WEIGHTS)).items())
    shards = {f"model-{n + 1}-of-2.safetensors": dict(tensors[n::2]) for n in range(2)}
    places = {name: file for file, held in shards.items() for name in held}
    places = changed_object(choices, places, {tensors[0][0]: [*shards, "config.json", ".", *TEXTS]})
    content = json.dumps({"weight_map": places}).encode()
    files[f"{WEIGHTS}.index.json"] = changed_json(choices, content) if choices.below(2) else content
    files |= {file: _saved(held) for file, held in shards.items()}
    _load_and_run(files)
    with _refusable(files) as folder:
        boostr.save(samples.small(), folder)
        assert (folder / "config.json").is_file()


def torch_file(data):
    choices, files, file = Choices(data), samples.checkpoint(), io.BytesIO()
    tensors, way = load(files.pop(WEIGHTS)), choices.below(3)
    tensors = changed_tensors(choices, tensors) if way == 0 else tensors
    torch.save(tensors, file, _use_new_zipfile_serialization=bool(choices.below(4)))
    content = file.getvalue()
    if way == 1:  # the pickle
        content = changed_bytes(choices, content, 2000)
    elif way == 2:  # the archive's directory
        content = content[:-1500] + changed_bytes(choices, content[-1500:])
    _load_and_run(files | {"pytorch_model.bin": content})


def adapter(data):
    choices = Choices(data)
    files = samples.adapter(name := choices.among(["llama", "mixtral", "granitemoehybrid"]))
    patterns = [{pattern: 2} for pattern in ("q_proj", "0.self_attn.q.proj", *PATTERNS)]
    known = dict.fromkeys(("rank_pattern", "alpha_pattern"), patterns)
    known |= dict(modules_to_save=[["lm_head"], ["norm"]], use_rslora=None, init_lora_weights=None)
    known |= dict(base_model_name_or_path=[".", *TEXTS])
    if choices.below(2):
        files[file] = changed_json(choices, files[file := "adapter_config.json"], known)
    else:
        files[file] = _changed_safetensors(choices, files[file := "adapter_model.safetensors"])
    with (
        _refusable(files) as folder,
        _laid_out(samples.checkpoint(name)) as base,
        contextlib.chdir(base),
        _no_hub(),
    ):
        _run(boostr.load(base, adapter=folder) if choices.below(4) < 3 else boostr.load(folder))


def tokenizer(data):
    choices, files = Choices(data), samples.checkpoint() | samples.tokenizer()
    file = choices.among(["tokenizer.json", "tokenizer_config.json"])
    keys = "added_tokens_decoder", "extra_special_tokens", "padding_side", "auto_map", "unk_token"
    known = dict.fromkeys(keys) | {
        "tokenizer_class": ["LlamaTokenizer", "GPT2Tokenizer", "Trainer"]
    }
    files[file] = changed_json(choices, files[file], known if "config" in file else ())
    with _refusable(files) as folder:
        _use(boostr.load(folder, device="meta").tokenizer)


def gguf(data):
    choices = Choices(data)
    name, quant = choices.among(
        [("llama", None), ("llama", "int4"), ("qwen3", "int8"), ("mamba2", None)]
    )
    files = samples.gguf(name, quant)
    with _laid_out(files) as folder:
        metadata, entries = read_header(open_source(folder / "model.gguf"))
    start = min(entry.offset for entry in entries.values())
    if choices.below(4) == 3:
        content = changed_bytes(choices, files["model.gguf"], start)
    else:
        table = {n: [[*e.shape[::-1]], int(e.type), e.offset - start] for n, e in entries.items()}
        if choices.below(3) == 2:
            table = _changed_table(choices, table)
        else:
            metadata = changed_object(choices, metadata, _gguf_keys(name))
        content = gguf_header(metadata, table) + files["model.gguf"][start:]
    with _refusable({"model.gguf": content}) as folder:
        _run(model := boostr.load(folder / "model.gguf"))
        if model.metadata.load_tokenizer is not None:
            _use(model.tokenizer)


def training_state(data):
    choices, files = Choices(data), samples.run()
    if choices.below(2):
        files[file] = changed_json(choices, files[file := "training_state.json"])
    else:
        files[file] = _changed_safetensors(choices, files[file := "training_state.safetensors"])
    options = samples.TRAINING | dict(steps=3, resume=True)
    with _refusable(files) as folder, contextlib.suppress(FloatingPointError):
        assert len(boostr.finetune(samples.small(), samples.ROWS, folder, **options).losses) == 3


TARGETS = [
    *(config, config_with_weights, generation_config, safetensors, quantized, index, torch_file),
    *(gptq, adapter, tokenizer, gguf, training_state),
]


def gguf_header(metadata, table):
    """`table` has each tensor's sizes, type and offset. The library would check what it wrote."""

    def text(value):
        return struct.pack("<Q", len(coded := value.encode(errors="surrogatepass"))) + coded

    def typed(value):
        if isinstance(value, list):
            items = [typed(item) for item in value]
            kind = items[0][0] if items else 0
            return 9, struct.pack("<IQ", kind, len(items)) + b"".join(item for _, item in items)
        if isinstance(value, bool):
            return 7, bytes([value])
        if isinstance(value, int):
            return 11, struct.pack("<Q", value % 2**64)
        return (12, struct.pack("<d", value)) if isinstance(value, float) else (8, text(str(value)))

    parts = [b"GGUF", struct.pack("<IQQ", 3, len(table), len(metadata))]
    for key, value in metadata.items():
        kind, content = typed(value)
        parts += text(key), struct.pack("<I", kind), content
    for name, (sizes, kind, offset) in table.items():
        parts += text(name), struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)
    header = b"".join(parts)
    return header + bytes(-len(header) % 32)


def _changed_table(choices, table):
    """Mostly so that every tensor still has its place."""
    sizes, kind, offset = table.pop(name := choices.among(table))
    match choices.below(4):
        case 0:
            other = choices.among([*table, "rope_freqs.weight", "blk.0.attn_q.bias", "x.ssm_a"])
            return (
                table
                | ({name: table[other]} if other in table else {})
                | {other: (sizes, kind, offset)}
            )
        case 1:
            flat = [torch.Size(sizes).numel()]
            sizes = choices.among([sizes[::-1], [*sizes, 1], [1, *sizes], flat, [2**63, *sizes]])
        case 2:
            kind = choices.among([26, 30, 20, choices.below(44)])  # some take the same room
        case 3:
            offset = choices.among(INTEGERS) % 2**64
    return table | {name: (sizes, kind, offset)}


def _gguf_keys(name):
    numbers = [*FLOATS, *INTEGERS]
    scaling = "factor", "attn_factor", "original_context_length", "yarn_beta_fast"
    return {
        f"{name}.rope.scaling.type": ["yarn", "none"],
        **{f"{name}.rope.scaling.{key}": numbers for key in scaling},
        **{f"general.sampling.{key}": numbers for key in ("temp", "top_k", "penalty_repeat")},
        **dict.fromkeys(("split.count", "general.alignment", "tokenizer.ggml.eot_token_id")),
        "tokenizer.ggml.model": ["llama", "gpt2", "none"],
    }


def _config_keys(model_type):
    return dict.fromkeys(key_types(find_family(model_type).config)) | _OTHER_KEYS


def _changed_safetensors(choices, content):
    end = 8 + int.from_bytes(content[:8], "little")
    match choices.below(4):
        case 0 | 1:
            return _saved(changed_tensors(choices, load(content)))
        case 2:
            header = changed_json(choices, content[8:end])
            return len(header).to_bytes(8, "little") + header + content[end:]
    return changed_bytes(choices, content, end)


def _saved(tensors):
    return save({name: tensor.clone() for name, tensor in tensors.items()})


@contextlib.contextmanager
def _laid_out(files):
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        yield Path(folder)


@contextlib.contextmanager
def _refusable(files):
    with _laid_out(files) as folder, warnings.catch_warnings(action="ignore"):
        try:
            yield folder
        except boostr.CheckpointError as error:
            assert str(folder) in str(error) or str(error).startswith("generation_config.json")
            assert len(str(error)) < 8000


def _no_hub():
    """A spoilt name of a base could be one on the hub."""
    refusal = boostr.CheckpointError("it is not a folder")
    return mock.patch("boostr.checkpoint.source._open_repository", side_effect=refusal)


def _load_and_run(files, **options):
    with _refusable(files) as folder:
        _run(boostr.load(folder, **options))


def _run(model):
    if (model.config.context_length or 6) >= 6:
        with contextlib.suppress(FloatingPointError):  # nothing marks a float as a wrong one
            assert len(boostr.generate(model, [1, 2, 3], max_new_tokens=2).tokens) <= 2


def _use(tokenizer):
    assert isinstance(tokenizer.decode(tokenizer.encode("")), str)
