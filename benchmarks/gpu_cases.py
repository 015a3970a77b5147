"""Runs a benchmark's cases so that no failure, device assert, crash or hang hides the others."""

import faulthandler
import gc
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import Any, NoReturn

Cases = Callable[[], Iterable[tuple[str, Callable[[], object]]]]  # of labels and what they run
_ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def seconds_left() -> float:
    """Return the time until the deadline that gpu.sh has set for this piece."""
    return float(os.environ.get("GPU_DEADLINE", "inf")) - time.time()


def patience() -> float:
    """Return the seconds after which a test or a case that starts now counts as hung."""
    return max(min(float(os.environ.get("PATIENCE", 180)), seconds_left()), 0.1)


def device_error() -> str | None:
    """Wait for the card, and return any error that has made it unusable to this process."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    try:
        if cuda is not None and cuda.is_initialized():
            cuda.synchronize()
    except Exception as error:
        return first_line(error)
    return None


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]


def inputs_in(trace: TracebackType | None) -> str:
    """List the variables of the project's frames. No value is read from the card."""
    lines = []
    for frame, line in traceback.walk_tb(trace):
        path = frame.f_code.co_filename
        is_ours = path.startswith(_ROOT) and "site-packages" not in path and path != __file__
        if is_ours or frame.f_code.co_name.startswith("test_"):
            named = ((name, _described(value)) for name, value in frame.f_locals.items())
            values = ", ".join(f"{name}={text}" for name, text in named if text != "...")
            lines += [f"  {os.path.basename(path)}:{line}: {values}"[:2000]] if values else []
    return "\n".join(["Inputs:", *lines])


def _described(value: Any, depth: int = 0) -> str:
    if _is_tensor(value):
        strides = "" if value.is_contiguous() else f" with strides {value.stride()}"
        return f"<{value.dtype} {list(value.shape)}{strides} on {value.device}>"
    if isinstance(value, list | tuple) and depth < 4:
        return f"[{', '.join(_described(item, depth + 1) for item in value[:16])}]"
    if isinstance(value, dict) and depth < 4:
        items = [*value.items()][:16]
        return f"{{{', '.join(f'{key}: {_described(item, depth + 1)}' for key, item in items)}}}"
    is_plain = value is None or isinstance(value, int | float | str)
    return repr(value)[:200] if is_plain or type(value).__name__ in ("dtype", "device") else "..."


def _is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def run_cases(cases: Cases) -> NoReturn:
    """Run them in a child process, and go on in a new one whenever that dies."""
    context = multiprocessing.get_context("spawn")
    begun, failed = context.RawValue("i", 0), context.RawValue("b", 0)
    label = context.RawArray("c", 512)  # of the case that is running
    while True:
        before, label.value = begun.value, b"the setup"
        child = context.Process(target=_run_from, args=(cases, begun, failed, label))
        child.start()
        child.join()
        if label.value:
            print(f"FAILED {label.value.decode()}: it crashed or hung (exit code {child.exitcode})")
        if not child.exitcode or begun.value == before:
            sys.exit(bool(failed.value or child.exitcode))
        failed.value = 1


def _run_from(cases: Cases, begun: Any, failed: Any, label: Any) -> None:
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    faulthandler.enable()
    for number, (name, run) in enumerate(cases()):
        if number < begun.value:
            continue
        begun.value, label.value = number + 1, name.encode()[:500]
        if seconds_left() < 5:
            print(f"NOT REACHED {name}")
            failed.value = 1
            continue
        faulthandler.dump_traceback_later(patience(), exit=True)
        try:
            run()
            if error := device_error():
                raise RuntimeError(error)
        except Exception as error:
            print(f"FAILED {name}: {first_line(error)}")
            print(traceback.format_exc(), inputs_in(error.__traceback__), sep="")
            failed.value = 1
            if device_error():
                label.value = b""
                os._exit(1)
        gc.collect()
        faulthandler.cancel_dump_traceback_later()
        label.value = f"the setup after {name}".encode()[:500]
    label.value = b""
