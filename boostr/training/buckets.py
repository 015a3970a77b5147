"""Averages gradients over ranks, a bucket at a time, overlapped with the backward pass."""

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
    wait: Wait | None = None  # set once its all-reduce is launched


class GradientBucketManager:
    """Groups gradients into buckets, and all-reduces each bucket as soon as it is complete.

    Buckets are launched in a fixed order, however gradients arrive, so that all ranks agree.

    Args:
        params: (id, numel, dtype) for each parameter, ideally in the order of the backward pass.
        comm: The communicator to average over.
        bucket_bytes: A new bucket starts where one would exceed this size, or the dtype changes.
        stream: A CUDA stream on which to launch the all-reduces.

    Raises:
        InvalidArgument: An id is repeated, a count is negative, or `bucket_bytes` is not positive.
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
        self._bucket_of: dict[Hashable, _Bucket] = {}
        self._launched = 0
        for key, count, dtype in params:
            if key in self._bucket_of or count < 0:
                raise InvalidArgument("params", "distinct ids, and counts", f"{key!r} of {count}")
            last = self._buckets[-1] if self._buckets else None
            capacity = bucket_bytes // dtype.itemsize
            if not last or last.dtype != dtype or last.size + count > capacity:
                self._buckets.append(last := _Bucket(dtype))
            last.places[key] = slice(last.size, last.size + count)
            last.size += count
            self._bucket_of[key] = last

    def num_buckets(self) -> int:
        return len(self._buckets)

    @torch.no_grad()
    def mark_grad_ready(self, id: Hashable, grad: Tensor) -> None:
        """Copy in a parameter's gradient, and launch complete buckets. An unknown id is ignored.

        Raises InvalidArgument for a wrong size or dtype, and RuntimeError if its bucket has left.
        """
        if (bucket := self._bucket_of.get(id)) is None:
            return
        place = bucket.places[id]
        if grad.numel() != place.stop - place.start or grad.dtype != bucket.dtype:
            expected = f"{place.stop - place.start} values of {bucket.dtype} for {id!r}"
            raise InvalidArgument("grad", expected, f"{grad.numel()} of {grad.dtype}")
        if bucket.wait is not None:
            raise RuntimeError(f"the gradient of {id!r} was already sent; call reset first")
        if bucket.flat is None:
            bucket.flat = torch.zeros(bucket.size, dtype=bucket.dtype, device=grad.device)
        # Dividing first means that the sum overflows only if the mean would.
        torch.div(grad, self._comm.world_size, out=bucket.flat[place].view(grad.shape))
        bucket.shapes[id] = grad.shape
        self._launch(only_complete=True)

    def wait_and_unflatten(self) -> dict[Hashable, Tensor]:
        """Return the mean gradients by id. One that this rank never marked is zeros, and flat."""
        self._launch(only_complete=False)
        means = {}
        for bucket in self._buckets:
            assert bucket.wait is not None and bucket.flat is not None
            bucket.wait()
            for key, place in bucket.places.items():
                means[key] = bucket.flat[place].view(bucket.shapes.get(key, (-1,)))
        return means

    def reset(self) -> None:
        """Prepare for the next step. Tensors that were already returned are not overwritten."""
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
            on_side_stream = self._stream is not None and bucket.flat.is_cuda
            if on_side_stream:
                self._stream.wait_stream(torch.cuda.current_stream(bucket.flat.device))
            with torch.cuda.stream(self._stream) if on_side_stream else nullcontext():
                bucket.wait = self._comm.all_reduce(bucket.flat)
            self._launched += 1
