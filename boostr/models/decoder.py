"""The model that every family builds: an embedding, blocks, a norm and a head."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor, nn

from boostr.errors import CheckpointError
from boostr.labels import IGNORED_LABEL
from boostr.models import inputs
from boostr.models.cache import Cache, parse_kv_dtype
from boostr.models.cache_pool import CachePool
from boostr.models.cached_pass import cached_pass
from boostr.models.config import Config
from boostr.models.layers.attention_weights import AttentionWeights, weights_wanted
from boostr.models.layers.calling import argument_count, call, checked_hidden, new_state
from boostr.models.layers.embedding import Embedding
from boostr.models.layers.experts import balancing_loss
from boostr.models.layers.linear import Head, computes_loss, times
from boostr.models.metadata import Metadata
from boostr.models.output import Output
from boostr.models.parallel.passes import begin_pass, check_hidden
from boostr.models.prefixes import with_repeats, without_repeats
from boostr.models.state import State
from boostr.models.step import Step
from boostr.ops.arguments import InvalidArgument, check_count, wide_dtype
from boostr.ops.collectives import Group
from boostr.ops.context import recomputed
from boostr.ops.loss import Reduction, cross_entropy
from boostr.runtime.devices import make_fork_safe
from boostr.runtime.memory import end_training
from boostr.runtime.passes import Handover


class Extras(NamedTuple):
    """What a pass was asked to keep, apart from its last hidden state."""

    hidden_states: bool = False
    attentions: AttentionWeights | None = None


class Decoder(nn.Module):
    """A causal language model. Its weights are unset until they are loaded or initialised."""

    _unwatched = ("metadata", "cache_pool")
    _kv_dtype: str | None = None
    _group: Group | None = None  # the ranks that it is split over
    _recomputed_blocks = 0  # without `recompute`, this many of the first blocks are recomputed

    def __init__(
        self,
        config: Config,
        blocks: Iterable[nn.Module],
        norm: nn.Module,
        *,
        embedding_scale: float = 1.0,
        input_scale: float = 1.0,
        logit_scale: float = 1.0,
        logit_cap: float | None = None,
        fp32_residual: bool = False,
        fp32_logits: bool = False,
        first_borrower: int | None = None,
    ) -> None:
        """Assemble an embedding, the `blocks`, the final `norm` and a head, sized by `config`.

        Args:
            embedding_scale: Multiplies the embedding's output.
            input_scale: Multiplies the first block's input, whether from ids or `inputs_embeds`.
            logit_scale: Multiplies the logits.
            logit_cap: With a cap c, the logits become c * tanh(logits / c).
            fp32_residual: Keep the residual stream in fp32 between blocks.
            fp32_logits: Return the logits in fp32.
            first_borrower: The index of the block from which on all only read earlier blocks'
                keys. Generation runs those blocks on just the last token of a prompt.
        """
        super().__init__()
        make_fork_safe()  # loading uses torch's threads, and the caller may fork afterwards
        self.config = config
        self.metadata = Metadata()
        self.cache_pool = CachePool()  # for the engine; no forward pass uses it
        self.embed_tokens = Embedding(
            config.vocab_size, config.hidden_size, config._padding_idx, gain=embedding_scale
        )
        self.layers = nn.ModuleList(blocks)
        self.norm = norm
        self.lm_head = Head(config.hidden_size, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.embed_tokens.weight
        self.recompute = False  # gradient checkpointing: keep only each block's input
        self._input_scale, self.logit_scale, self.logit_cap = input_scale, logit_scale, logit_cap
        self._fp32_residual = fp32_residual
        self._fp32_logits, self.first_borrower = fp32_logits, first_borrower

    @property
    def device(self) -> torch.device:
        return next(chain(self.norm.parameters(), self.parameters())).device

    @property
    def dtype(self) -> torch.dtype:
        return next(chain(self.norm.parameters(), self.parameters())).dtype

    @property
    def kv_dtype(self) -> str | None:
        """How new caches store keys and values: "int8", or None for the model's dtype.

        Setting it raises ValueError for another value, or for "int8" with latent attention.
        """
        return self._kv_dtype

    @kv_dtype.setter
    def kv_dtype(self, value: torch.dtype | str | None) -> None:
        if kv_dtype := parse_kv_dtype(value):
            self._states(1, 1, kv_dtype)  # a layer may refuse it
        self._kv_dtype = kv_dtype
        self.cache_pool.clear()

    @property
    def num_embeddings(self) -> int:
        """The vocabulary size. It differs from the config's if the embedding was replaced."""
        return getattr(self.embed_tokens, "num_embeddings", self.config.vocab_size)

    @property
    def head_chunk_size(self) -> int:
        """How many positions to score at a time, so that a chunk has about eight million logits."""
        return max((1 << 23) // self.config.vocab_size, 64)

    @property
    def generation_config(self) -> dict[str, Any]:
        """The checkpoint's defaults for `generate`."""
        return self.metadata.generation_config

    @generation_config.setter
    def generation_config(self, values: dict[str, Any]) -> None:
        self.metadata.generation_config = values

    @property
    def tokenizer(self) -> Any:
        """A transformers tokenizer, loaded on first use. Raises CheckpointError without one."""
        if self.metadata.load_tokenizer is None:
            raise CheckpointError(
                "this model has no tokenizer; pass tokenizer= when loading it, or use token ids"
            )
        return self.metadata.load_tokenizer()

    @tokenizer.setter
    def tokenizer(self, tokenizer: Any) -> None:
        self.metadata.load_tokenizer = (
            None if tokenizer is None else functools.partial(_same, tokenizer)
        )

    @torch.no_grad()
    def initialize(self) -> None:
        """Draw fresh weights from torch's generator, as transformers does for the family."""
        for module in reversed(list(self.modules())):  # a layer may redraw its projections
            if draw := getattr(module, "initialize_weights", None):
                draw(self.config.initializer_range)

    def train(self, mode: bool = True) -> Self:
        if not mode:
            end_training()
        return super().train(mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.cache_pool.clear()
        if self.metadata.mtp and self.metadata.mtp.head:
            self.metadata.mtp.head._apply(fn)
        return cast(Self, super()._apply(fn, recurse))  # type: ignore[no-untyped-call]

    def set_vocab_size(self, size: int) -> None:
        """Bring the config and any other tables up to date with a resized embedding and head."""
        self.config = dataclasses.replace(self.config, vocab_size=size)

    def new_cache(self, batch: int, max_length: int) -> Cache:
        """Return an empty cache for `batch` rows of up to `max_length` tokens.

        Raises InvalidArgument unless both are positive integers, and MemoryError if it cannot fit.
        """
        check_count("batch", batch)
        check_count("max_length", max_length)
        layers = self.cache_spec(batch, max_length)
        return Cache(self.config, layers, batch, max_length, self.device, self.kv_dtype)

    def cache_spec(self, batch: int, max_length: int) -> list[State]:
        """Return each layer's state on the meta device: a cache's shapes, with no memory."""
        return self._states(batch, max_length, self.kv_dtype)

    def _states(self, batch: int, max_length: int, kv_dtype: str | None) -> list[State]:
        dtype = self.dtype
        with torch.device("meta"):
            states = [new_state(block, batch, max_length, dtype) for block in self.layers]
        return [state._in_int8() for state in states] if kv_dtype else states

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        labels: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        keep_logits: bool = False,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
        num_items_in_batch: int | Tensor | None = None,
        per_token: bool = False,
        share_prefixes: bool = False,
    ) -> Output:
        """Run the model on `input_ids` [B, S], or on `inputs_embeds` [B, S, hidden].

        Args:
            attention_mask: 1 for a token and 0 for a pad. With a cache it covers either the new
                tokens or all so far.
            position_ids: Without a cache, positions that restart at 0 mark packed documents,
                which see nothing of each other.
            cache: Holds the earlier tokens, and is advanced in place.
            labels: [B, S], unshifted, with -100 where there is no loss.
            logits_to_keep: Compute logits only for the last so many positions (0 is all), or for
                a tensor of positions.
            keep_logits: Return the logits even in training mode with labels.
            output_hidden_states: Also return each block's input, and the last hidden state.
            output_attentions: Also return each attention layer's weights [B, heads, S, keys]. The
                keys are the cached tokens and then the new ones, in order.
            num_items_in_batch: Divide the summed loss by this, not by the number of labels.
            per_token: With labels, also return `token_losses`, which are differentiable.
            share_prefixes: In one packed row of ids, read only once what a document starts with
                if the one before does too. The results are the same, apart from dropout's noise.

        Raises:
            InvalidArgument: An argument is wrong, or the cache is full. Nothing has changed.
        """
        vocabulary = self.num_embeddings
        tokens = inputs.checked_tokens(
            input_ids, inputs_embeds, vocabulary, self.config.hidden_size
        )
        if cache is not None:
            inputs.check_cache(cache, tokens, self.config, len(self.layers))
        mask = inputs.checked_mask(attention_mask, tokens, cache)
        positions = inputs.checked_positions(position_ids, tokens)
        labels = inputs.checked_labels(labels, tokens, vocabulary)
        kept = inputs.checked_kept(logits_to_keep, tokens)
        self._check_tokens(tokens, mask, positions, cache)
        batch, length = tokens.shape[:2]

        weights = None
        if output_attentions:
            if cache is not None and cache._is_tentative:
                raise InvalidArgument("output_attentions", "False in a tentative pass", True)
            held = [] if cache is None else cache._lengths
            weights = AttentionWeights.for_pass(tokens, attention_mask, held)
        extras = Extras(output_hidden_states, weights)
        if self._group is not None:
            given = {"attention_mask": mask, "position_ids": positions, "labels": labels}
            begin_pass(self._group, self.training, tokens, **given)

        def finish(out: Output, step: Step) -> None:
            """Add the logits and the loss. With a cache, an exception here undoes the pass too."""
            hidden = out.last_hidden_state
            if self._group is not None:
                check_hidden(self._group, hidden)
            if labels is None or keep_logits or not self.training:
                out.kept_logits = self.compute_logits(hidden if kept is None else hidden[:, kept])
            if labels is not None:
                whole, targets = out.kept_logits if kept is None else None, step.targets(labels)
                total = self._loss(hidden, whole, targets, "none" if per_token else "sum")
                if per_token:
                    out.token_losses, total = total, total.sum()
                items = num_items_in_batch
                count = (targets != IGNORED_LABEL).sum() if items is None else items
                out.loss = out.token_loss = total / count
                if out.routes:
                    weight, added = self.config.router_loss
                    out.aux_loss = balancing_loss(out.routes, mask)
                    out.loss = out.loss + weight * out.aux_loss if added else out.loss

        if cache is not None:
            plain = labels is None and kept is None and not any(extras)
            plain &= self._group is None or not self.training  # which would switch generators
            return cached_pass(self, tokens, mask, positions, cache, plain, extras, finish)[0]
        step = Step.uncached(batch, length, mask, positions, tokens.device)
        read = without_repeats(self, tokens, step) if share_prefixes and weights is None else step
        out = with_repeats(self._run_blocks(read._distinct(tokens), read, None, extras), read)
        finish(out, step)
        return out

    def _run_blocks(
        self, tokens: Tensor, step: Step, cache: Cache | None, extras: Extras | None = None
    ) -> Output:
        """Run a pass that is not replayed, up to and including the final norm."""
        keeps_states, weights = extras or Extras()
        seen: list[Tensor] | None = [] if keeps_states else None
        if weights is not None:
            weights.attach(step)
        routes: list[tuple[Tensor, Tensor]] = []
        step._note_route = routes.append
        hidden = self._hidden(tokens, step, cache, seen)
        step._note_route = None  # recomputing a block for its gradients must not add routes
        states = None if seen is None else (*seen, hidden)
        attentions = None if weights is None else tuple(weights.layers)
        return Output(hidden, hidden_states=states, routes=tuple(routes), attentions=attentions)

    def _hidden(
        self, tokens: Tensor, step: Step, cache: Cache | None, seen: list[Tensor] | None
    ) -> Tensor:
        """Return [B, S, hidden] after the final norm, and append each block's input to `seen`."""
        x = self._embed(tokens, step)
        keeps_all = seen is not None or weights_wanted(step) is not None
        last_only_from = None if keeps_all or x.shape[1] == 1 else self._last_only_from(cache)
        # Recomputing a block would note its attention weights again.
        recomputes = torch.is_grad_enabled() and weights_wanted(step) is None
        for index, block in enumerate(self.layers):
            if seen is not None:
                seen.append(x)
            if index == last_only_from:
                x, step = x[:, -1:], step._last_token()
            if self._fp32_residual:
                x = x.to(wide_dtype(x))
            if cache is None and recomputes and (self.recompute or index < self._recomputed_blocks):
                x = _recomputed(block, x, step)
            else:
                x = run_block(block, x, step, None if cache is None else cache.layers[index])
                if cache is not None and cache.kv_dtype and x.requires_grad:
                    x.register_hook(_refuse_backward)
        return cast(Tensor, self.norm(x))

    def _last_only_from(self, cache: Cache | None) -> int | None:
        """Return the index of the first block that needs only the last token of this pass."""
        if self.first_borrower is None or cache is None or not cache._last_only:
            return None
        # Blocks may have been moved or replaced since `first_borrower` was set.
        writers = [index for index, state in enumerate(cache.layers) if state.tensors()]
        return max(self.first_borrower, max(writers, default=-1) + 1)

    def _embed(self, tokens: Tensor, step: Step) -> Tensor:
        """Return the first block's input, from ids [B, S] or from their embeddings."""
        x = tokens if tokens.is_floating_point() else self.embed_tokens(tokens)
        return times(x, self._input_scale)

    def _check_tokens(
        self, tokens: Tensor, mask: Tensor | None, positions: Tensor | None, cache: Cache | None
    ) -> None:
        """Raise InvalidArgument for tokens that a subclass cannot embed."""

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Return the logits for hidden states [..., hidden]: the head, its scale and its cap."""
        logits = times(self.lm_head(hidden), self.logit_scale)
        if self.logit_cap is not None:
            logits = (logits / self.logit_cap).tanh() * self.logit_cap
        return logits.to(wide_dtype(logits)) if self._fp32_logits else logits

    def _loss(
        self, hidden: Tensor, logits: Tensor | None, targets: Tensor, reduction: Reduction
    ) -> Tensor:
        if logits is not None or not computes_loss(self.lm_head):
            logits = self.compute_logits(hidden) if logits is None else logits
            return cross_entropy(logits, targets, reduction=reduction)
        scaled = times(hidden, self.logit_scale)  # the head is linear, so its input can take that
        loss = self.lm_head(scaled, labels=targets, cap=self.logit_cap, reduction=reduction)
        return cast(Tensor, loss)


def run_block(block: nn.Module, x: Tensor, step: Step, state: State | None) -> Tensor:
    """Run one of a decoder's `layers`, which may be any module that keeps the shape of x."""
    try:
        out = call(block, argument_count(block), x, step, state)
    except TypeError as error:
        if "required positional argument" in str(error):
            error.add_note(
                "Blocks and mixers are called with (x, step, state). A pre-hook must return "
                "(x, *inputs[1:]), and a wrapper must pass all three on, as nn.Sequential does not."
            )
        raise
    return checked_hidden(out, block)


def unwrapped(model: Any) -> Decoder:
    """Return the decoder inside the wrappers of torch.compile and DistributedDataParallel.

    Raises TypeError for anything that is not a boostr model.
    """
    while not isinstance(model, Decoder):
        if (inner := getattr(model, "_orig_mod", getattr(model, "module", None))) is None:
            is_wrapper = isinstance(getattr(model, "_decoder", None), Decoder)
            hint = "the one that as_transformers took" if is_wrapper else "boostr.load(source)"
            raise TypeError(
                f"expected a model from boostr.load, not a {type(model).__name__}; pass {hint}"
            )
        model = inner
    return model


def _recomputed(block: nn.Module, x: Tensor, step: Step) -> Tensor:
    if not torch.compiler.is_compiling():
        return cast(Tensor, recomputed(run_block, block, x, step, None))

    def pure(x: Tensor) -> tuple[Tensor, list[tuple[Tensor, Tensor]], dict[str, Any]]:
        """Under torch.compile a checkpointed function may not change the shared step."""
        routes: list[tuple[Tensor, Tensor]] = []
        handover = Handover(step._handover.values)
        own = dataclasses.replace(step, _shared={}, _note_route=routes.append, _handover=handover)
        out = run_block(block, x, own, None)
        added = {k: v for k, v in handover.values.items() if k not in step._handover.values}
        return out, routes, added

    out, routes, added = recomputed(pure, x)
    step._handover.values.update(added)
    for route in routes:
        assert step._note_route is not None
        step._note_route(route)
    return cast(Tensor, out)


def _refuse_backward(_: Tensor) -> None:
    raise RuntimeError(
        'no gradient passes through a cache with kv_dtype="int8"; run the model without a cache, '
        "or set model.kv_dtype = None before making one"
    )


def _same(value: Any) -> Any:
    return value
