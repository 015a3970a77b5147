"""`as_transformers`."""

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import (
    CausalLMOutputWithPast,
    MoeCausalLMOutputWithPast,
    MoeModelOutputWithPast,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from boostr.checkpoint.loading import Location
from boostr.checkpoint.savable import check_fit
from boostr.checkpoint.saving import folder_at
from boostr.data.end_tokens import listed_ends
from boostr.errors import CheckpointError
from boostr.interop.wrapper import adapters, checkpoints, configs, passes, reference
from boostr.interop.wrapper.caches import CACHE
from boostr.interop.wrapper.generating import Generating
from boostr.interop.wrapper.outputs import LaterLogits, TrainingOutput
from boostr.interop.wrapper.paths import View, mount
from boostr.lora.layers import Adapted
from boostr.models import Config, Decoder, Output
from boostr.models.decoder import unwrapped
from boostr.models.layers.experts import balancing_loss
from boostr.models.layers.linear import Head, gives_loss
from boostr.quant.layers import QuantizedLayer
from boostr.quant.surgery import format_of


def as_transformers(model: Decoder) -> Any:
    """A `PreTrainedModel` over the same layers, for Trainer, TRL, peft and pipelines.

    Nothing is copied: what changes one of the two changes the other.
    """
    if isinstance(model, Wrapper):
        return model
    decoder = unwrapped(model)
    try:
        check_fit(decoder)
    except CheckpointError as error:  # it may only be run, but a trainer would find this out late
        warnings.warn(f"a trainer's checkpoints will be refused: {error}", stacklevel=2)
    # Pipelines and Trainer's label smoothing know a causal model only by the name of its class.
    # peft records that with the module's, and imports it to open the adapter's base.
    kind, origin = decoder.config.model_type, decoder.metadata.origin
    if name := MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get((origin and origin.model_type) or kind):
        return _named(name, "transformers")(decoder)
    return _named("LlamaForCausalLM", __name__)(decoder)


class Backbone(View):
    """The model without its head, which TRL calls."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self._view(decoder)
        # Fixed here, as transformers fixes it when it builds the embedding.
        pad = decoder.config.source.get("pad_token_id")
        is_ours = decoder.config.model_type == "llama" and type(pad) is int
        self._frozen_row = pad if is_ours else None  # which a plain boostr Llama trains

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        output_router_logits: bool | None = None,
        return_dict: bool | None = None,
        past_key_values: Any = None,
        **kwargs: Any,
    ) -> Any:
        cache = past_key_values if cache is None else cache
        out, cache = passes.run(
            self._decoder, input_ids, attention_mask, position_ids, inputs_embeds, cache,
            use_cache, kwargs, caches_by_default=False, frozen_row=self._frozen_row,
            logits_to_keep=1, output_hidden_states=bool(output_hidden_states),
        )  # fmt: skip
        fields = _extras(out, cache, bool(output_router_logits))
        result = MoeModelOutputWithPast(out.last_hidden_state, **fields)
        return result.to_tuple() if return_dict is False else result


class Wrapper(View, PreTrainedModel, Generating):
    _backbone: Backbone
    accepts_loss_kwargs = True  # or Trainer would average the means of micro-batches
    supports_gradient_checkpointing = True
    _no_split_modules = ["Block"]  # noqa: RUF012  (transformers' own class attribute)
    _head_is_read = False  # by TRL, which multiplies by its weight and never calls it
    _was_resized = False
    _peft_adapters = 0  # that have been checked

    def __init__(self, decoder: Decoder) -> None:
        PreTrainedModel.__init__(self, configs.model_config(decoder))
        self._view(decoder)
        adapters.make_adaptable(decoder)
        self._paths = paths = mount(self, Backbone)
        self.base_model_prefix, _, _ = paths["layers"].partition(".")
        vars(self)["_backbone"] = self._modules[self.base_model_prefix]
        if not isinstance(self._backbone, Backbone):  # the checkpoint's names have no prefix
            vars(self).update(_backbone=Backbone(decoder), base_model_prefix="")
        self._tied_weights_keys = {f"{paths['lm_head']}.weight": f"{paths['embed_tokens']}.weight"}
        self.loss_type = "ForCausalLM"  # so that Trainer counts the labels that are left by a shift
        self.generation_config = configs.generation_config(decoder)
        self.post_init()  # type: ignore[no-untyped-call]
        self._ends = listed_ends(decoder.generation_config)
        self._settings = configs.settings(self.config)
        self._trained = {name for name, p in decoder.named_parameters() if p.requires_grad}
        self.config.name_or_path = reference.stand_in_for(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "peft_config" not in state:  # a copy is its own reference
            self.config.name_or_path = reference.stand_in_for(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (type(self).__name__, type(self).__module__), vars(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "forward":
            self._note_forward(value)
        elif name == "peft_config" and value:  # peft sets it once its layers are in
            self._note_peft(value)
        super().__setattr__(name, value)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        *,
        num_items_in_batch: int | Tensor | None = None,
        keep_logits: bool = False,
        output_hidden_states: bool | None = None,
        output_router_logits: bool | None = None,
        return_dict: bool | None = None,
        past_key_values: Any = None,
        **kwargs: Any,
    ) -> Any:
        """As transformers' causal models. In training, logits are formed when they are read."""
        decoder, config = self._decoder, self.config
        if len(peft_config := vars(self).get("peft_config", ())) > self._peft_adapters:
            self._note_peft(peft_config)  # a later one is added with no notice

        def setting(name: str, given: bool | None) -> bool:
            return bool(getattr(config, name, False) if given is None else given)

        cache, as_dict = (
            past_key_values if cache is None else cache,
            setting("return_dict", return_dict),
        )
        defers = (
            as_dict
            and not keep_logits
            and isinstance(logits_to_keep, int)
            and not logits_to_keep
            and not torch.compiler.is_compiling()
            and gives_loss(decoder.lm_head)
        )
        infers = labels is None and not decoder.training
        out, cache = passes.run(
            decoder, input_ids, attention_mask, position_ids, inputs_embeds, cache, use_cache,
            kwargs, frozen_row=self._backbone._frozen_row,
            caches_by_default=infers and getattr(config, "use_cache", True),
            labels=labels, num_items_in_batch=num_items_in_batch,
            logits_to_keep=logits_to_keep, keep_logits=not defers,
            output_hidden_states=setting("output_hidden_states", output_hidden_states),
        )  # fmt: skip

        routes = setting("output_router_logits", output_router_logits) and bool(out.routes)
        fields = _extras(out, cache, routes)
        fields.update(loss=out.token_loss, logits=out.kept_logits)
        kind: Any = MoeCausalLMOutputWithPast if routes else CausalLMOutputWithPast
        if routes:
            length = out.last_hidden_state.shape[1]
            mask = None if attention_mask is None else attention_mask[:, -length:]
            fields["aux_loss"] = balancing_loss(out.routes, mask)
            if labels is not None:
                weight = getattr(config, "router_aux_loss_coef", 0.0)
                fields["loss"] = fields["loss"] + weight * fields["aux_loss"]
        if out.kept_logits is None:
            kind, fields["logits"] = TrainingOutput, LaterLogits(decoder, out.last_hidden_state)
        return kind(**fields) if as_dict else kind(**fields).to_tuple()

    @classmethod
    def can_generate(cls) -> bool:
        return True  # transformers would look for its own mixin among the direct bases

    def train(self, mode: bool = True) -> Self:
        self._share_end_tokens()
        return super().train(mode)

    def _share_end_tokens(self) -> None:
        """Trainer adds the tokenizer's to the wrapper's, and `finetune` adds to the model's."""
        own, inner = self.generation_config, self._decoder.generation_config
        outer_ends, inner_ends = listed_ends({"eos_token_id": own.eos_token_id}), listed_ends(inner)
        if outer_ends != self._ends:
            self._ends = inner["eos_token_id"] = outer_ends + [
                n for n in inner_ends if n not in self._ends + outer_ends
            ]
        elif inner_ends != self._ends:
            self._ends = inner_ends
        if outer_ends != self._ends:
            own.eos_token_id = self._ends

    # The parts

    @property
    def base_model(self) -> nn.Module:
        return self._backbone

    @property
    def dtype(self) -> torch.dtype:
        return self._decoder.dtype

    @property
    def is_quantized(self) -> bool:
        """Only while training would reach no more than the norms, which Trainer then refuses."""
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
        if self._head_is_read and isinstance(head, QuantizedLayer):
            return head.as_float(nn.Parameter(head.weight.dequantize(), requires_grad=False))
        return head

    def set_output_embeddings(self, new_embeddings: Any) -> None:
        self._decoder.lm_head = new_embeddings

    def init_weights(self) -> None:
        """As in a model that transformers has loaded, none is left to draw."""

    initialize_weights = init_weights

    def tie_weights(self, *args: Any, **kwargs: Any) -> None:
        head, table = self._decoder.lm_head, self._decoder.embed_tokens
        are_plain = "weight" in head._parameters and "weight" in table._parameters
        if are_plain and self._own_config().tie_word_embeddings:
            head.weight = table.weight

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        decoder = self._decoder
        if any(
            isinstance(m, QuantizedLayer | Adapted) for m in (decoder.embed_tokens, decoder.lm_head)
        ):
            raise ValueError(
                "cannot resize an embedding or a head that is quantised or has a boostr adapter; "
                "resize it first"
            )
        table = super().resize_token_embeddings(*args, **kwargs)
        if type(decoder.lm_head) is nn.Linear:  # transformers made it, without the fused loss
            decoder.lm_head.__class__ = Head
        self._was_resized |= len(table.weight) != decoder.config.vocab_size
        decoder.config = dataclasses.replace(decoder.config, vocab_size=len(table.weight))
        return table

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._decoder.cache_pool.clear()
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    # Checkpointing of activations, under the names from before and after transformers 5.23

    @property
    def gradient_checkpointing(self) -> bool:
        return self._decoder.recompute

    @gradient_checkpointing.setter
    def gradient_checkpointing(self, value: bool) -> None:
        self._decoder.recompute = value

    def activation_checkpointing_enable(
        self,
        activation_checkpointing_kwargs: Mapping[str, Any] | None = None,
        every_n_layers: int = 1,
        offload: bool = False,
    ) -> None:
        given = dict(activation_checkpointing_kwargs or {})
        given.pop("use_reentrant", None)  # either gives the same gradients
        asked = [*given, *["every_n_layers"] * (every_n_layers != 1), *["offload"] * offload]
        if asked:
            raise ValueError(
                f"a boostr model runs every block again as a whole, and does not take {asked[0]}"
            )
        self._decoder.recompute = True

    def gradient_checkpointing_enable(
        self, gradient_checkpointing_kwargs: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        Wrapper.activation_checkpointing_enable(self, gradient_checkpointing_kwargs, **kwargs)

    def activation_checkpointing_disable(self) -> None:
        self._decoder.recompute = False

    gradient_checkpointing_disable = activation_checkpointing_disable

    # Files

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
        safe_serialization: bool = True,
        **kwargs: Any,
    ) -> None:
        """Write a checkpoint, in one file of any size, or else the model's boostr adapter."""
        if getattr(self, "_hf_peft_config_loaded", False):  # by `add_adapter`; only that is saved
            super().save_pretrained(save_directory, is_main_process, state_dict, **kwargs)
            return
        asked = [name for name, value in kwargs.items() if value != _SAVING.get(name)]
        if asked or not safe_serialization:
            name = asked[0] if asked else "safe_serialization=False"
            raise ValueError(f"save_pretrained of a boostr model does not take {name}")
        self._share_end_tokens()
        if is_main_process:
            generation = configs.generation_values(self.generation_config)
            folder, config = folder_at(save_directory), self._own_config()
            checkpoints.save(self._decoder, self._paths, folder, config, generation, state_dict)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Takes the names on disk too, since Trainer resumes by passing a file's tensors here."""
        state, spared = checkpoints.restored(self._decoder, self._paths, state_dict)
        result = super().load_state_dict(state, strict=False, assign=assign)
        result.missing_keys[:] = [name for name in result.missing_keys if name not in spared]
        if strict and any(result):
            raise RuntimeError(f"the state_dict does not fit the model: {result}")
        return result

    def _own_config(self) -> Config:
        return configs.edited(self._decoder.config, self.config, self._settings)

    # What other tools do to it

    def _note_forward(self, forward: Any) -> None:
        parameters = inspect.signature(getattr(forward, "__func__", forward), follow_wrapped=False)
        if "fused_lm_head" in parameters.parameters:
            if isinstance(self._decoder.lm_head, Adapted):
                raise ValueError(
                    "TRL reads the head's weight and would pass over its adapter; leave lm_head "
                    "out of the targets, or use Trainer"
                )
            self._head_is_read = True

    def _note_peft(self, peft_config: Mapping[str, Any]) -> None:
        try:
            adapters.check_peft(self._decoder, peft_config)
        except ValueError:
            if "peft_config" not in vars(self):  # so that another config can be tried
                adapters.remove_peft(self._decoder, self._trained)
            raise
        if self.name_or_path and adapters.base_has_changed(self._decoder, self._was_resized):
            warnings.warn(
                f"the weights are no longer those of {self.name_or_path}, so peft's adapter will "
                "name no base. Save the base too, and give both when you load them",
                stacklevel=2,
            )
            self.name_or_path = ""
            for config in peft_config.values():
                config.base_model_name_or_path = None
        # TRL's reference is now the adapter, turned off.
        self.config.name_or_path = self.name_or_path
        from boostr.interop.wrapper import peft_lora  # only now is peft known to be installed

        peft_lora.fuse(self._decoder)
        self._peft_adapters = len(peft_config)


# The defaults of transformers' other options for saving.
_SAVING = {"push_to_hub": False, "save_peft_format": True, "save_original_format": True}


def _extras(out: Output, cache: Any, routes: bool) -> dict[str, Any]:
    logits = {"router_logits": tuple(logits for logits, _ in out.routes)} if routes else {}
    return {CACHE: cache, "hidden_states": out.hidden_states, **logits}


@functools.cache
def _named(name: str, module: str) -> type[Wrapper]:
    return type(name, (Wrapper,), {"__module__": module})


def _blank(name: str, module: str) -> Wrapper:
    return object.__new__(_named(name, module))
