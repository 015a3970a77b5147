"""transformers' `generate`, over a boostr cache."""

from typing import Any

from torch import Tensor
from transformers import GenerationConfig, GenerationMixin

from boostr.generation.request import initial_capacity
from boostr.interop.wrapper.caches import GrowingCache, checked_cache
from boostr.models import Decoder

# These differ only in how transformers would allocate, and some checkpoints name one.
_PLAIN_CACHES = None, "dynamic", "static", "sliding_window", "hybrid", "hybrid_chunked"


class Generating(GenerationMixin):
    _decoder: Decoder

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
        if given is None and generation_config.use_cache is not False:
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
