"""Averages gradients over ranks, a bucket at a time, while the backward pass goes on."""

from collections.abc import Hashable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from boostr.ops.arguments import InvalidArgument, check_count
from boostr.training.communicators import Communicator, Wait


@dataclass
class _Bucket:
    dtype: torch.dtype
    places: dict[Hashable, slice] = field(default_factory=dict)
    size: int = 0  # in elements
    flat: Tensor | None = None
    shapes: dict[Hashable, torch.Size] = field(default_factory=dict)  # of the gradients so far
    wait: Wait | None = None  # once it is launched


class GradientBucketManager:
    """`params` are (id, numel, dtype), best in the order in which their gradients come.

    A bucket closes when the next parameter would overflow it, or has another dtype. Buckets are
    launched in order, whatever the order of their gradients, so that all ranks pair them alike.
    `stream` is a CUDA stream to launch them on.
    """

    def __init__(
        self,
        params: Iterable[tuple[Hashable, int, torch.dtype]],
        comm: Communicator,
        bucket_bytes: int,
        stream: Any = None,
    ) -> None:
        check_count("bucket_bytes", bucket_bytes)
        self._comm, self._stream = comm, stream
        self._buckets: list[_Bucket] = []
        self._homes: dict[Hashable, _Bucket] = {}
        self._launched = 0
        for key, count, dtype in params:
            if key in self._homes or count < 0:
                raise InvalidArgument("params", "distinct ids, and counts", f"{key!r} of {count}")
            last = self._buckets[-1] if self._buckets else None
            if (
                not last
                or last.dtype != dtype
                or (last.size + count) * dtype.itemsize > bucket_bytes
            ):
                self._buckets.append(last := _Bucket(dtype))
            last.places[key] = slice(last.size, last.size + count)
            last.size += count
            self._homes[key] = last

    def num_buckets(self) -> int:
        return len(self._buckets)

    @torch.no_grad()
    def mark_grad_ready(self, id: Hashable, grad: Tensor) -> None:
        """Copy in a final gradient, and launch what is then complete. An unknown id is ignored."""
        if (bucket := self._homes.get(id)) is None:
            return
        place = bucket.places[id]
        if grad.numel() != place.stop - place.start or grad.dtype != bucket.dtype:
            expected = f"{place.stop - place.start} values of {bucket.dtype} for {id!r}"
            raise InvalidArgument("grad", expected, f"{grad.numel()} of {grad.dtype}")
        if bucket.wait is not None:
            raise RuntimeError(f"the gradient of {id!r} is already on its way; call reset first")
        if bucket.flat is None:
            bucket.flat = torch.zeros(bucket.size, dtype=bucket.dtype, device=grad.device)
        # Divided first, so that the sum overflows only if the mean would.
        torch.div(grad, self._comm.world_size, out=bucket.flat[place].view(grad.shape))
        bucket.shapes[id] = grad.shape
        self._launch(only_complete=True)

    def wait_and_unflatten(self) -> dict[Hashable, Tensor]:
        """The mean of each gradient. One not marked here counts as zeros, and comes flat."""
        self._launch(only_complete=False)
        means = {}
        for bucket in self._buckets:
            assert bucket.wait is not None and bucket.flat is not None
            bucket.wait()
            for key, place in bucket.places.items():
                means[key] = bucket.flat[place].view(bucket.shapes.get(key, (-1,)))
        return means

    def reset(self) -> None:
        """Start another step. Means that were handed out stay as they are."""
        for bucket in self._buckets:
            bucket.flat, bucket.shapes, bucket.wait = None, {}, None
        self._launched = 0

    def _launch(self, only_complete: bool) -> None:
        for bucket in self._buckets[self._launched :]:
            if only_complete and len(bucket.shapes) < len(bucket.places):
                return
            if bucket.flat is None:
                filled = (other.flat.device for other in self._buckets if other.flat is not None)
                device = next(filled, self._comm.device)
                bucket.flat = torch.zeros(bucket.size, dtype=bucket.dtype, device=device)
            aside = self._stream is not None and bucket.flat.is_cuda
            if aside:
                self._stream.wait_stream(torch.cuda.current_stream(bucket.flat.device))
            with torch.cuda.stream(self._stream) if aside else nullcontext():
                bucket.wait = self._comm.all_reduce(bucket.flat)
            self._launched += 1
