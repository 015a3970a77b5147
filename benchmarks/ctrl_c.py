"""Presses Ctrl-C at several moments of each command, and gives the seconds that it took to end."""

import argparse
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def commands(data: str) -> dict[str, list[str]]:
    return {
        "generate": ["generate", "one two " * 3000],
        "generate --input": ["generate", "--input", data, "--output", "out"],
        "finetune": ["finetune", "--data", data, "--output", "out", "--batch-size", "2"],
        "finetune --full": ["finetune", "--data", data, "--output", "out", "--full"],
        "quantize": ["quantize", "--quant", "int4", "--output", "out"],
        "export": ["export", "--dtype", "float32", "--output", "out"],
        "export GGUF": ["export", "--dtype", "float32", "--output", "out.gguf"],
        "eval": ["eval", "--data", data],
        "bench": ["bench"],
    }


def pressed(arguments: list[str], after: float) -> float | None:
    """Seconds until it ended, or None if it was done before."""
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            [sys.executable, "-m", "boostr", *arguments],
            cwd=folder,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process,
    ):
        time.sleep(after)
        process.send_signal(signal.SIGINT)
        start = time.perf_counter()
        errors = process.communicate()[1]
        seconds = time.perf_counter() - start
    if "Traceback" in errors or process.returncode not in (0, 130, -signal.SIGINT):
        raise RuntimeError(f"{arguments[0]} at {after} s ended with {process.returncode}: {errors}")
    return seconds if process.returncode else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a checkpoint folder")
    parser.add_argument("data", type=Path, help="a file of a few hundred examples")
    parser.add_argument("--moments", nargs="+", type=float, default=[0.2, 1, 2, 3, 4, 6, 20])
    args = parser.parse_args()
    for name, arguments in commands(str(args.data.resolve())).items():
        arguments += "--model", str(args.model.resolve())
        waits: dict[float, float] = {}
        for moment in sorted(args.moments):
            if (seconds := pressed(arguments, moment)) is None:
                break
            waits[moment] = seconds
        print(f"{name}:", ", ".join(f"{s:.2f} s at {at:g}" for at, s in waits.items()), flush=True)


if __name__ == "__main__":
    main()
