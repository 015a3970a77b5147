"""Captures CUDA graphs, so that all those of one stream share the memory of their temporaries.

That is safe because a graph here leaves no result in that memory, and a stream runs one at a time.
"""

import gc
import threading
from collections.abc import Callable
from weakref import WeakSet

import torch

from boostr.interrupts import interrupt_deferred

_capturing = threading.Lock()
# For each stream, the one on which its graphs are captured, and those graphs that are still alive.
# Both the allocator's free blocks and cuBLAS's workspace belong to the capturing stream.
_shared: dict[torch.cuda.Stream, tuple[torch.cuda.Stream, WeakSet["Graph"]]] = {}


class Graph:
    """Repeats what `run` launches. `run` must copy its results into tensors that already exist."""

    def __init__(self, run: Callable[[], None], device: torch.device) -> None:
        self._stream, self._graph = torch.cuda.current_stream(device), torch.cuda.CUDAGraph()
        with _capturing, interrupt_deferred():
            if self._stream not in _shared:
                _shared[self._stream] = torch.cuda.Stream(device), WeakSet()
            side, neighbours = _shared[self._stream]
            # A pool ends with its last graph, and torch refuses to use it again after that.
            neighbour = next(iter(neighbours), None)
            try:
                with torch.cuda.stream(side):
                    self._capture(run, None if neighbour is None else neighbour._graph)
            except BaseException:
                # torch may still count the pool as being captured into. The stream goes with it,
                # since its cuBLAS workspace lies in that pool.
                del _shared[self._stream]
                raise
            neighbours.add(self)

    def __call__(self) -> None:
        caller = torch.cuda.current_stream(self._stream.device)
        if caller == self._stream:
            with torch.cuda.device(caller.device):
                return self._graph.replay()
        # On the caller's stream, it could overlap with a graph that uses the same memory.
        self._stream.wait_stream(caller)
        with torch.cuda.stream(self._stream):
            self._graph.replay()
        caller.wait_stream(self._stream)

    def _capture(self, run: Callable[[], None], neighbour: torch.cuda.CUDAGraph | None) -> None:
        """`torch.cuda.graph` would also wait for the device, and empty the allocator's cache."""
        pool, collects = None if neighbour is None else neighbour.pool(), gc.isenabled()
        gc.disable()  # freeing an old graph would spoil the capture
        try:
            with torch.inference_mode(False):  # it makes tensors that all later graphs share
                self._graph.capture_begin(pool=pool, capture_error_mode="relaxed")
            try:
                run()
            finally:
                self._graph.capture_end()
        finally:
            if collects:
                gc.enable()
