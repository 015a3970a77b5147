"""Notices when a model would no longer compute what it did, so that kept prefixes are stale."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from boostr.models import Decoder
from boostr.models.overrides import forward_of, hooks_of
from boostr.ops import registry
from boostr.ops.torch_internals import GLOBAL_HOOKS
from boostr.runtime.foreign import UsersLayers
from boostr.runtime.watch import Watch

_SAMPLES = 4  # values of each tensor; every one costs a read from main memory


class ModelVersion:
    """A model as it is now: its structure, its attributes and its weights."""

    def __init__(self, model: Decoder) -> None:
        registry.load(model.device.type)  # which would otherwise count as a change
        self._model, self._watch = model, Watch([], _NoUsersLayers(), model=model)
        layers = self._watch.modules
        # A hook or a patched method can depend on anything, such as a variable of its caller's.
        self.can_be_watched = not (
            self._watch.obstacle
            or any(GLOBAL_HOOKS)
            or any(m._forward_hooks or m._forward_pre_hooks or "forward" in vars(m) for m in layers)
        )
        tensors = self._watch.tensors
        self._counted = [tensor for tensor in tensors if not torch.is_inference(tensor)]
        self._samples: dict[object, list[Tensor]] = defaultdict(list)
        for tensor in tensors:
            if tensor.numel() and tensor.is_contiguous() and not tensor.is_meta:
                values = tensor.detach().view(-1)
                step = len(values) // _SAMPLES + 1
                self._samples[tensor.dtype, tensor.device].append(values[step // 2 :: step])
        self._state = self._current()

    def is_current(self) -> bool:
        return not self._watch.changed() and self._current() == self._state

    def _current(self) -> object:
        # torch does not count a write through `.data` or by a fused optimizer, so look at values.
        samples = [torch.cat(views).view(torch.uint8).tolist() for views in self._samples.values()]
        writes, model = sum([tensor._version for tensor in self._counted]), self._model
        return (
            writes,
            samples,
            registry.revision,
            model.kv_dtype,
            hooks_of(model),
            forward_of(model),
        )


class _NoUsersLayers(UsersLayers):
    """Makes a `Watch` look into users' layers too. A recording need not, since it calls them."""

    def __contains__(self, module: nn.Module) -> bool:
        return False

    def has_class(self, kind: type) -> bool:
        return False
