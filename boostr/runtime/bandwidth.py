"""Measures how fast a device reads its memory, which is the limit on decoding."""

import itertools
import timeit

import torch

from boostr.ops.cpu.launch import launch, readable
from boostr.runtime.memory import allocate

_LINE = 8  # int64 words in a cache line
_PREFETCHES = (0, False), (8, False), (16, False), (16, True)  # lines ahead, and only into L2


def measure_bandwidth(device: torch.device | str = "cpu", size: int = 1 << 30) -> float:
    """Return the best rate, in bytes a second, at which `device` reads `size` bytes.

    A core keeps more reads in flight over several streams in huge pages than it does in torch's
    sum, and the decode kernels read that way. The best pattern depends on the processor.
    """
    [words] = allocate([((size // 8,), torch.int64)], torch.device(device))
    words.fill_(1)  # pages that were never written all share one page of zeros
    if not readable(words):
        values = words.view(torch.float32).fill_(1)
        return size / min(timeit.repeat(lambda: values.sum().item(), repeat=8, number=1))
    patterns = list(itertools.product((1, 2, 4, 8, 16), _PREFETCHES))
    return max(_rate(words, streams, prefetch) for streams, prefetch in 2 * patterns)


def _rate(words: torch.Tensor, streams: int, prefetch: tuple[int, bool]) -> float:
    threads = torch.get_num_threads()
    # A length that is not a power of two puts the streams in different cache sets.
    length = (len(words) // _LINE // threads // streams - 67) * _LINE
    parts = words[: threads * streams * length].view(threads, streams, length)
    out = words.new_empty(threads)
    seconds = timeit.timeit(lambda: launch("read_streams", (out, parts), prefetch), number=1)
    return parts.nbytes / seconds
