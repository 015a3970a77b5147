"""Makes TRL use a copy of the model in memory as its reference model.

TRL's DPO, KTO, GRPO and RLOO trainers load `config.name_or_path` with the Auto classes, which would
miss any training, adapter or quantisation since loading. So that path is a temporary folder, with
the tokenizer and a config that leads the Auto classes back to the model in memory.
"""

import contextlib
import copy
import inspect
import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from boostr.checkpoint.files import write_json
from boostr.errors import CheckpointError
from boostr.quant.surgery import quantized_weights

_wrappers: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()  # by folder


class ReferenceConfig(PreTrainedConfig):
    model_type = "boostr_reference"


class Reference:
    config_class = ReferenceConfig

    @staticmethod
    def from_pretrained(folder: str, *args: Any, **kwargs: Any) -> Any:
        """Return a frozen copy of the model, which shares the weights that do not train."""
        if (wrapper := _wrappers.get(str(folder))) is None:
            raise CheckpointError(f"{folder} stood for a model in memory, which is gone")
        decoder = wrapper._decoder
        for path, module in decoder.named_modules():
            if "forward" in vars(module) and not inspect.ismethod(module.forward):
                raise ValueError(
                    f"{path}.forward is a function, which in a copy of the model would still call "
                    "the layer that trains. Patch it with types.MethodType, or pass ref_model"
                )
        frozen = (parameter for parameter in decoder.parameters() if not parameter.requires_grad)
        shared = *frozen, *quantized_weights(decoder), decoder.metadata.load_tokenizer
        clone = copy.deepcopy(decoder, {id(part): part for part in shared})
        return type(wrapper)(clone.requires_grad_(False).eval())


def stand_in_for(wrapper: Any) -> str:
    """Make the folder, which lasts as long as the wrapper. TRL names its output after it."""
    AutoConfig.register(ReferenceConfig.model_type, ReferenceConfig, exist_ok=True)
    AutoModelForCausalLM.register(ReferenceConfig, Reference, exist_ok=True)
    top = Path(tempfile.mkdtemp(prefix="boostr-"))
    weakref.finalize(wrapper, _remove, top, os.getpid())
    (folder := top / (Path(wrapper.name_or_path).name or "model")).mkdir()
    values = {"model_type": ReferenceConfig.model_type, "architectures": ["BoostrReference"]}
    write_json(folder / "config.json", values | {"auto_map": {}})
    with contextlib.suppress(CheckpointError):  # the model has no tokenizer
        wrapper._decoder.tokenizer.save_pretrained(folder)
    _wrappers[str(folder)] = wrapper
    return str(folder)


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a data loader's worker must not remove it
        shutil.rmtree(folder, ignore_errors=True)
