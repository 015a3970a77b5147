"""`as_transformers`, and the `PreTrainedModel` that it returns."""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from boostr.checkpoint.savable import fitted_to_config
from boostr.checkpoint.saving import output_folder
from boostr.checkpoint.source import Location
from boostr.data.end_tokens import listed_ends
from boostr.errors import CheckpointError
from boostr.interop.wrapper import adapters, checkpoints, configs, observers, reference, trl_head
from boostr.interop.wrapper.forward import Backbone, CausalLM
from boostr.interop.wrapper.generating import Generating
from boostr.interop.wrapper.paths import mount, stated_type
from boostr.lora.layers import Adapted
from boostr.lora.surgery import has_adapter
from boostr.lora.token_rows import TokenRows, TokenRowsHead
from boostr.models import Config, Decoder
from boostr.models.decoder import unwrapped
from boostr.models.layers.linear import Head
from boostr.models.parallel import group_of
from boostr.quant.layers import QuantizedLayer
from boostr.quant.surgery import format_of

# The defaults of transformers' other options for saving.
_SAVING = dict(
    push_to_hub=False, safe_serialization=True, save_peft_format=True, save_original_format=True
)

_SECOND_TABLE = "embed_tokens_per_layer"  # in Gemma 4


def as_transformers(model: Decoder) -> Any:
    """Wrap a model as a `PreTrainedModel`, for Trainer, TRL, peft and pipelines.

    The wrapper shares the model's layers, so training, casting or adapting one changes the other.
    Raises TypeError if `model` is not a boostr model, and ValueError if it is split over ranks.
    Warns if it could not be saved.
    """
    if isinstance(model, Wrapper):
        return model
    decoder = unwrapped(model)
    if group_of(decoder) is not None:
        raise ValueError(
            "a model that is split over ranks cannot be wrapped: Trainer, TRL and peft would take "
            "each rank's share for a whole model, and give the ranks different rows. Train it "
            "with boostr.finetune, or load it without tensor_parallel"
        )
    try:
        fitted_to_config(decoder, as_adapter=has_adapter(decoder))
    except CheckpointError as error:  # it can still run, but a trainer would fail late
        warnings.warn(f"a trainer's checkpoints will be refused: {error}", stacklevel=2)
    # Pipelines and Trainer's label smoothing recognise a causal model by the name of its class.
    # peft records that name and its module, and imports them to load an adapter's base.
    if name := MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(stated_type(decoder)):
        return _class_named(name, "transformers")(decoder)
    return _class_named("LlamaForCausalLM", __name__)(decoder)


# transformers lets a model generate only if GenerationMixin is a direct base.
class Wrapper(CausalLM, PreTrainedModel, Generating, GenerationMixin):
    accepts_loss_kwargs = True  # otherwise Trainer would average the means of micro-batches
    supports_gradient_checkpointing = True
    _no_split_modules = ["Block"]  # noqa: RUF012  (transformers' own class attribute)
    _trl_reads_head = False  # TRL multiplies by the head's weight, and never calls the head

    def __init__(self, decoder: Decoder) -> None:
        PreTrainedModel.__init__(self, configs.model_config(decoder))
        self._view(decoder)
        self._peft = adapters.PeftState(decoder)
        self._paths = paths = mount(self, Backbone)
        self.base_model_prefix, _, _ = paths["layers"].partition(".")
        vars(self)["_backbone"] = self._modules[self.base_model_prefix]
        if not isinstance(self._backbone, Backbone):  # the checkpoint's names have no prefix
            vars(self).update(_backbone=Backbone(decoder), base_model_prefix="")
        self._tied_weights_keys = {f"{paths['lm_head']}.weight": f"{paths['embed_tokens']}.weight"}
        self.loss_type = "ForCausalLM"  # so that Trainer counts the labels after shifting them
        self.generation_config = configs.generation_config(decoder)
        self.post_init()  # type: ignore[no-untyped-call]
        self._eos_ids = listed_ends(decoder.generation_config)
        self._settings = configs.settings(self.config)
        self.config.name_or_path = reference.stand_in_for(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "peft_config" not in state:  # a copy needs a reference folder of its own
            self.config.name_or_path = reference.stand_in_for(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new_wrapper, (type(self).__name__, type(self).__module__), vars(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "forward":  # TRL patches it
            patch = inspect.signature(getattr(value, "__func__", value), follow_wrapped=False)
            reads_head = "fused_lm_head" in patch.parameters
            if reads_head and isinstance(self._decoder.lm_head, Adapted):
                raise ValueError(
                    "TRL reads the head's weight and would ignore its adapter; leave lm_head out "
                    "of the targets, or use Trainer"
                )
            self._trl_reads_head |= reads_head
            self._has_users_forward |= observers.is_users(value)
            value = trl_head.accelerated(value) if reads_head else value
        elif name == "peft_config" and value:  # peft sets it once its layers are in place
            self._peft.accept(self, value)
        super().__setattr__(name, value)

    def train(self, mode: bool = True) -> Self:
        self._sync_eos_ids()
        return super().train(mode)

    def _sync_eos_ids(self) -> None:
        """Merge the end tokens that Trainer added to the wrapper and `finetune` to the model."""
        own, shared = self.generation_config, self._decoder.generation_config
        outer, inner = listed_ends({"eos_token_id": own.eos_token_id}), listed_ends(shared)
        if outer != self._eos_ids:
            added = [token for token in inner if token not in self._eos_ids + outer]
            inner = shared["eos_token_id"] = outer + added
        self._eos_ids = inner
        if outer != inner:
            own.eos_token_id = inner

    @property
    def base_model(self) -> nn.Module:
        return self._backbone

    @property
    def dtype(self) -> torch.dtype:
        return self._decoder.dtype

    @property
    def is_quantized(self) -> bool:
        """True only with no adapter, when just the norms would train. Trainer refuses that."""
        trained = [name for name, p in self.named_parameters() if p.requires_grad]
        is_adapted = "peft_config" in vars(self) or any(".lora_" in name for name in trained)
        return bool(trained and not is_adapted and format_of(self._decoder.layers))

    def get_decoder(self) -> nn.Module:
        return self._backbone

    def get_input_embeddings(self) -> nn.Module:
        return self._decoder.embed_tokens

    def set_input_embeddings(self, value: Any) -> None:
        self._decoder.embed_tokens = value

    def get_output_embeddings(self) -> nn.Module:
        head: nn.Module = self._decoder.lm_head
        if self._trl_reads_head and isinstance(head, QuantizedLayer):
            return head.as_float(nn.Parameter(head.weight.dequantize(), requires_grad=False))
        if self._trl_reads_head and isinstance(head, TokenRowsHead):
            return head.as_plain()
        return head

    def set_output_embeddings(self, new_embeddings: Any) -> None:
        self._decoder.lm_head = new_embeddings

    def init_weights(self) -> None:
        """Do nothing, since the weights are already set."""

    initialize_weights = init_weights

    def tie_weights(self, *args: Any, **kwargs: Any) -> None:
        head, table = self._decoder.lm_head, self._decoder.embed_tokens
        are_plain = all("weight" in layer._parameters for layer in (head, table))
        if are_plain and self.config.tie_word_embeddings:
            head.weight = table.weight

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        decoder = self._decoder
        layers = decoder.embed_tokens, decoder.lm_head, getattr(decoder, _SECOND_TABLE, None)
        if any(isinstance(layer, QuantizedLayer | Adapted | TokenRows) for layer in layers):
            raise ValueError(
                "cannot resize an embedding or a head that is quantised or has a boostr adapter; "
                "resize it first"
            )
        table = super().resize_token_embeddings(*args, **kwargs)
        if type(decoder.lm_head) is nn.Linear:  # transformers made it, so it lacks the fused loss
            decoder.lm_head.__class__ = Head
        self._peft.was_resized |= len(table.weight) != decoder.config.vocab_size
        decoder.set_vocab_size(len(table.weight))
        if hasattr(decoder, _SECOND_TABLE):
            self.config.vocab_size_per_layer_input = getattr(decoder, _SECOND_TABLE).num_embeddings
        return table

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._decoder.cache_pool.clear()
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    @property
    def gradient_checkpointing(self) -> bool:
        return self._decoder.recompute

    @gradient_checkpointing.setter
    def gradient_checkpointing(self, value: bool) -> None:
        self._decoder.recompute = value

    def enable_input_require_grads(self) -> None:
        hook = self.get_input_embeddings().register_forward_hook(observers.require_gradient)
        self._require_grads_hooks = [*getattr(self, "_require_grads_hooks", ()), hook]

    def activation_checkpointing_enable(
        self,
        activation_checkpointing_kwargs: Mapping[str, Any] | None = None,
        every_n_layers: int = 1,
        offload: bool = False,
    ) -> None:
        # Reentrant and non-reentrant checkpointing give the same gradients.
        asked = [name for name in activation_checkpointing_kwargs or () if name != "use_reentrant"]
        if asked := asked + ["every_n_layers"] * (every_n_layers != 1) + ["offload"] * offload:
            raise ValueError(f"a boostr model recomputes whole blocks and does not take {asked[0]}")
        self._decoder.recompute = True

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("open a checkpoint with boostr.as_transformers(boostr.load(source))")

    def save_pretrained(  # type: ignore[override]
        self,
        save_directory: Location,
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        *,
        max_shard_size: int | str | None = None,
        **kwargs: Any,
    ) -> None:
        """Write the model's boostr adapter if it has one, and otherwise a one-file checkpoint."""
        if getattr(self, "_hf_peft_config_loaded", False):  # `add_adapter` was called; save that
            super().save_pretrained(save_directory, is_main_process, state_dict, **kwargs)
            return
        if asked := [(name, value) for name, value in kwargs.items() if value != _SAVING.get(name)]:
            raise ValueError("a boostr model cannot be saved with {}={!r}".format(*asked[0]))
        self._sync_eos_ids()
        if is_main_process:
            generation = configs.generation_values(self.generation_config)
            folder, config = output_folder(save_directory), self._own_config()
            checkpoints.save(self._decoder, self._paths, folder, config, generation, state_dict)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Also accept the checkpoint's names, since Trainer resumes with a file's tensors."""
        state, optional = checkpoints.rename_for_loading(self._decoder, self._paths, state_dict)
        result = super().load_state_dict(state, strict=False, assign=assign)
        result.missing_keys[:] = [name for name in result.missing_keys if name not in optional]
        if strict and any(result):
            raise RuntimeError(f"the state_dict does not fit the model: {result}")
        return result

    def _own_config(self) -> Config:
        return configs.edited(self._decoder.config, self.config, self._settings)


@functools.cache
def _class_named(name: str, module: str) -> type[Wrapper]:
    return type(name, (Wrapper,), {"__module__": module})


def _new_wrapper(name: str, module: str) -> Wrapper:
    return object.__new__(_class_named(name, module))
