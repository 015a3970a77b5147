"""`boostr info`."""

from typing import Any

from boostr.cli import flags, terminal


@flags.shared(flags.ModelFlags, flags.CacheFlags, without=["tokenizer"])
def info(model: flags.Model = None, as_json: flags.Json = False, **given: Any) -> None:
    """Show the processor and each op's backend. With --model, also show its shape and memory."""
    from boostr.checkpoint.loading import parse_device, parse_dtype
    from boostr.evaluation import report

    flags.start(given["threads"])
    loaded = None if model is None else flags.load_model(given | {"model": model})
    found = report.machine_report()
    if loaded is None:
        found["ops"] = report.ops_report(parse_dtype(given["dtype"]), parse_device(given["device"]))
    else:
        found["ops"] = report.ops_report(loaded.dtype, loaded.device)
        found["model"] = report.model_report(loaded)
    if as_json:
        terminal.show_json(found)
        return
    terminal.show_table(machine_rows(found))
    terminal.show("")
    ops = [(name, *choice.values()) for name, choice in found["ops"].items()]
    terminal.show_table([("op", "backend", "why"), *ops])
    if loaded is not None:
        terminal.show("")
        terminal.show_table([("model", model), *_model_rows(found["model"])])


def machine_rows(found: dict[str, Any]) -> list[tuple[str, object]]:
    pool = f", on {found['thread_pool']}" if found["thread_pool"] else ""
    instruction_set = found["instruction_set"] or "none"
    return [
        ("processor", found["processor"]),
        ("instruction set", f"{instruction_set}: {found['instruction_set_reason']}"),
        ("threads", f"{found['threads']}{pool}"),
        *((f"cuda:{number}", name) for number, name in enumerate(found["gpus"])),
        ("torch", found["torch"]),
    ]


def _model_rows(model: dict[str, Any]) -> list[tuple[str, object]]:
    shape = "{model_type}, {layers} layers of width {hidden_size}, vocabulary {vocab_size}"
    sizes = {unit: model[f"cache_bytes_per_{unit}"] for unit in ("token", "row")}
    cache = " and ".join(f"{n / 1e3:,.1f} kB per {unit}" for unit, n in sizes.items() if n)
    most = model["cache_bytes_at_context"]
    obstacle = model["replay_obstacle"]
    types = model["weight_bytes_by_type"]
    held = f"{len(types)} types" if len(types) > 1 else model["dtype"]
    return [
        ("shape", shape.format(**model)),
        ("context", f"{model['context_length'] or 'any number of'} tokens"),
        ("parameters", f"{model['parameters']:,}"),
        ("weights", f"{model['weight_bytes'] / 1e6:,.1f} MB in {held} on {model['device']}"),
        *((f"  {name}", f"{size / 1e6:,.2f} MB") for name, size in types.items() if len(types) > 1),
        ("cache", cache + (f"; at most {most / 1e6:,.1f} MB per row" if most else "")),
        ("decode step", f"op by op: {obstacle}" if obstacle else "replayed"),
    ]
