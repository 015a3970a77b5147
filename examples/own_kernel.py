"""A C++ kernel of your own for `ops.swiglu`: compiled, checked, and run by a model that generates.

python examples/own_kernel.py weights/tiny-llama
"""

import ctypes
import os
import subprocess
import sys
import tempfile

import torch
from torch import Tensor

import boostr
from boostr import ops

SOURCE = """
#include <cmath>
#include <cstdint>

extern "C" void swiglu(float* out, const float* gate, const float* up, int64_t count) {
  for (int64_t i = 0; i < count; ++i) out[i] = gate[i] / (1 + std::exp(-gate[i])) * up[i];
}
"""

with tempfile.TemporaryDirectory() as folder:
    command = [os.environ.get("CXX", "c++"), "-O3", "-shared", "-fPIC", "-x", "c++", "-"]
    subprocess.run([*command, "-o", f"{folder}/swiglu.so"], input=SOURCE, text=True, check=True)
    library = ctypes.CDLL(f"{folder}/swiglu.so")
library.swiglu.argtypes = [*[ctypes.c_void_p] * 3, ctypes.c_int64]
library.swiglu.restype = None


def is_fp32_on_cpu(gate: Tensor, up: Tensor) -> bool:
    return gate.is_cpu and gate.dtype == up.dtype == torch.float32


# Other calls, and those that need a gradient, still go to boostr's kernels.
@ops.swiglu.kernel("mine", when=is_fp32_on_cpu)
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    gate, up = gate.contiguous(), up.contiguous()  # the op has checked that their shapes agree
    out = torch.empty_like(gate)
    library.swiglu(out.data_ptr(), gate.data_ptr(), up.data_ptr(), out.numel())
    return out


ops.check("mine")  # compares the kernel with the op's reference, on the op's samples

model = boostr.load(sys.argv[1], dtype="float32", device="cpu")
with ops.trace() as calls:
    done = boostr.generate(model, "ROMEO:\n", max_new_tokens=40)
print(done.text)
print(f"the kernel ran {calls['swiglu', 'mine']} times")
