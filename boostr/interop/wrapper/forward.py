"""The wrapper's forward passes. In training, logits are computed only if someone reads them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import modeling_outputs as outputs

from boostr.interop.wrapper import passes
from boostr.interop.wrapper.adapters import PeftState
from boostr.interop.wrapper.paths import View
from boostr.models import Decoder
from boostr.models.layers.experts import balancing_loss
from boostr.models.layers.linear import computes_loss

_SAMPLE = 61  # how many values of each of the head's parameters are checked for changes


class Backbone(View):
    """The model without its head, which TRL calls."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self._view(decoder)
        # transformers gives the pad token's embedding no gradient, but a plain boostr Llama does.
        pad = decoder.config.source.get("pad_token_id")
        self.frozen_row = pad if decoder.config.model_type == "llama" and type(pad) is int else None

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
        *,
        output_attentions: bool | None = None,
        share_prefixes: bool = False,
        **kwargs: Any,
    ) -> Any:
        out, cache = passes.run(
            self._decoder, input_ids, attention_mask, position_ids, inputs_embeds, cache,
            use_cache, kwargs, caches_by_default=False, frozen_row=self.frozen_row,
            logits_to_keep=1, output_hidden_states=bool(output_hidden_states),
            output_attentions=bool(output_attentions), share_prefixes=share_prefixes,
        )  # fmt: skip
        fields: dict[str, Any] = {"cache": cache, "hidden_states": out.hidden_states}
        fields["attentions"] = out.attentions
        if output_router_logits:
            fields["router_logits"] = tuple(logits for logits, _ in out.routes)
        result = outputs.MoeModelOutputWithPast(out.last_hidden_state, **fields)
        return result.to_tuple() if return_dict is False else result


class CausalLM(View):
    """The whole model, with the arguments and outputs of transformers' causal models."""

    config: Any
    _backbone: Backbone
    _peft: PeftState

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
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        output_router_logits: bool | None = None,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        def setting(name: str, given: Any = None) -> Any:
            return getattr(self.config, name, False) if given is None else given

        self._peft.check_later_adapters(self)
        decoder, as_dict = self._decoder, setting("return_dict", return_dict)
        keeps_all = isinstance(logits_to_keep, int) and not logits_to_keep
        is_lazy = as_dict and keeps_all and not keep_logits and not torch.compiler.is_compiling()
        infers = labels is None and not decoder.training
        out, cache = passes.run(
            decoder, input_ids, attention_mask, position_ids, inputs_embeds, cache, use_cache,
            kwargs, frozen_row=self._backbone.frozen_row,
            caches_by_default=infers and getattr(self.config, "use_cache", True),
            labels=labels, num_items_in_batch=num_items_in_batch, logits_to_keep=logits_to_keep,
            keep_logits=not (is_lazy and computes_loss(decoder.lm_head)),
            output_hidden_states=bool(setting("output_hidden_states", output_hidden_states)),
            output_attentions=bool(setting("output_attentions", output_attentions)),
        )  # fmt: skip

        kind: Any = outputs.CausalLMOutputWithPast
        fields: dict[str, Any] = {"loss": out.token_loss, "logits": out.kept_logits, "cache": cache}
        if out.routes and setting("output_router_logits", output_router_logits):
            kind, length = outputs.MoeCausalLMOutputWithPast, out.last_hidden_state.shape[1]
            mask = None if attention_mask is None else attention_mask[:, -length:]
            fields["router_logits"] = tuple(logits for logits, _ in out.routes)
            fields["aux_loss"] = aux_loss = balancing_loss(out.routes, mask)
            if labels is not None:
                fields["loss"] = out.token_loss + setting("router_aux_loss_coef") * aux_loss
        if out.kept_logits is None:
            kind, fields["logits"] = TrainingOutput, LazyLogits(decoder, out.last_hidden_state)
        result = kind(hidden_states=out.hidden_states, attentions=out.attentions, **fields)
        return result if as_dict else result.to_tuple()


class LazyLogits:
    """Stands in for the logits among an output's items, from which accelerate and DDP copy it."""

    def __init__(self, decoder: Decoder, hidden: Tensor) -> None:
        self._decoder, self._hidden = decoder, hidden
        self._logits: Tensor | None = None
        self._head, self._sample = decoder.lm_head, self._sample_head()
        kind = hidden.device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def __repr__(self) -> str:
        return "<computed when read as .logits>"

    def compute(self) -> Tensor:
        if self._logits is None:
            now = self._sample_head()
            same = self._head is self._decoder.lm_head and len(now) == len(self._sample)
            if not same or not all(map(_identical, now, self._sample)):
                raise RuntimeError(
                    "in training, logits are computed when they are first read, and the head has "
                    "changed since this pass; read them sooner, or pass keep_logits=True"
                )
            with torch.autocast(*self._autocast), torch.enable_grad():
                logits = self._decoder.compute_logits(self._hidden)
                self._logits = logits.float() if self._autocast[2] else logits  # as accelerate does
        return self._logits

    def _sample_head(self) -> list[Tensor]:
        """Copy some of its weights: fused optimisers change them without bumping their version."""
        trained = (p.detach() for p in self._decoder.lm_head.parameters() if p.requires_grad)
        return [p.flatten()[:: p.numel() // _SAMPLE + 1].clone() for p in trained]


def _identical(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a, b.to(a), 0, 0, equal_nan=True)


def _computed(value: Any) -> Any:
    return value.compute() if isinstance(value, LazyLogits) else value


@dataclass
class TrainingOutput(outputs.MoeCausalLMOutputWithPast):
    """An output that computes its logits when they are read by name or by index."""

    def __getattribute__(self, name: str) -> Any:
        return _computed(super().__getattribute__(name))

    def __getitem__(self, key: Any) -> Any:
        if type(key) is int:  # transformers would read every item
            return _computed(tuple(self.values())[key])
        return _computed(super().__getitem__(key))  # type: ignore[no-untyped-call]

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401
