"""transformers' `generate`: sampling on boostr's engine, and the rest over a boostr cache."""

from typing import Any

from torch import Tensor
from transformers import GenerationConfig, GenerationMixin

from boostr.generation.request import initial_capacity
from boostr.interop.wrapper import observers, sampling
from boostr.interop.wrapper.caches import GrowingCache, checked_cache
from boostr.models import Decoder

# These differ only in how transformers would allocate, and some checkpoints name one.
_PLAIN_CACHES = None, "dynamic", "static", "sliding_window", "hybrid", "hybrid_chunked"


class Generating(GenerationMixin):
    _decoder: Decoder
    _has_users_forward = False  # the engine would not call it

    def _sample(
        self: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        config, cache = generation_config, model_kwargs.get("cache")
        rules = input_ids, logits_processor, stopping_criteria
        wants_steps = synced_gpus or streamer is not None or config.return_dict_in_generate
        is_new = cache is not None and not cache._is_callers
        if config.do_sample and is_new and not wants_steps and self._is_unobserved():
            tokens = sampling.sampled(self._decoder, *rules, config._pad_token_tensor, model_kwargs)
            if tokens is not None:
                return tokens
        loop: Any = GenerationMixin._sample
        return loop(self, *rules, config, synced_gpus, streamer, **model_kwargs)

    def _is_unobserved(self: Any) -> bool:
        """Whether the engine would skip no code of the user's, or of peft's prompt tuning."""
        prepare = getattr(self.prepare_inputs_for_generation, "__func__", None)
        is_own = prepare is Generating.prepare_inputs_for_generation
        return is_own and not self._has_users_forward and not observers.has_hooks(self)

    def _prepare_cache_for_generation(  # type: ignore[override]
        self,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        generation_mode: object,
        batch_size: int,
        max_cache_length: int,
    ) -> None:
        if (kind := generation_config.cache_implementation) not in _PLAIN_CACHES:
            raise ValueError(
                f"a boostr model has no {kind} cache; leave cache_implementation unset"
            )
        given = checked_cache(model_kwargs.get("cache"))
        if given is not None:
            given._is_callers = True
        elif generation_config.use_cache is not False:
            model_kwargs["cache"] = GrowingCache(initial_capacity(max_cache_length))

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        next_sequence_length: int | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        cache, new = checked_cache(kwargs.get("cache")), next_sequence_length
        if cache is not None and new and cache._crosses_rope_switch(new):
            if input_ids.shape[1] != cache.get_seq_length() + new:
                raise ValueError(
                    "past longrope's threshold the earlier tokens must be read again, so pass all "
                    "of them as input_ids"
                )
            cache.reset()
            new = None
        prepare: Any = super().prepare_inputs_for_generation
        return dict(
            prepare(input_ids, next_sequence_length=new, inputs_embeds=inputs_embeds, **kwargs)
        )

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError("a boostr model has no paged cache; use boostr.generate_batch")
