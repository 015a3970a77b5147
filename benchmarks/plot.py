"""Draws what `compare.py --json` or `quantization.py --json` wrote. Needs matplotlib."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

COLOURS = {"boostr": "#0b6bcb", "llama.cpp": "#e8912d", "transformers": "#9aa0a6"}


def speeds(runs: list[Any]) -> Any:
    rows = [row for run in runs for row in run["rows"]]
    measures = list(dict.fromkeys(row["measure"] for row in rows))
    groups = [[row for row in rows if row["measure"] == measure] for measure in measures]

    widths = [len(group) for group in groups]
    figure, axes = plt.subplots(
        1, len(groups), figsize=(12, 3.4), width_ratios=widths, layout="constrained", squeeze=False
    )
    for axis, measure, group in zip(axes[0], measures, groups, strict=True):
        for offset, (who, colour) in enumerate(COLOURS.items()):
            bars = {at + (offset - 1) * 0.3: row[who] for at, row in enumerate(group) if who in row}
            drawn = axis.bar(list(bars), list(bars.values()), 0.28, color=colour, label=who)
            axis.bar_label(drawn, fmt="%.0f", fontsize=8)
        axis.set_xticks(range(len(group)), [row["model"] for row in group])
        axis.set(title=measure, yticks=[])
        axis.spines[["left", "top", "right"]].set_visible(False)
    figure.legend(
        *axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    return figure


def trade_offs(runs: list[Any]) -> Any:
    """Decode speed against divergence, for the models whose divergence was measured."""
    models = {m: rows for run in runs for m, rows in run["formats"].items() if "kl" in rows["bf16"]}
    figure, axes = plt.subplots(
        1, len(models), figsize=(11, 3.8), layout="constrained", squeeze=False
    )
    for axis, (model, rows) in zip(axes[0], models.items(), strict=True):
        for name, row in rows.items():
            who = "llama.cpp" if name.startswith("Q") else "boostr"
            place = row["kl"], row["decode"]
            axis.plot(*place, "o", color=COLOURS[who], label=who)
            side = (
                {"xytext": (-6, -3), "ha": "right"} if "calibrated" in name else {"xytext": (6, -3)}
            )
            axis.annotate(name, place, textcoords="offset points", fontsize=9, **side)
        axis.set(title=model, xscale="log", xlabel="KL divergence from fp32 (less is better)")
        axis.set(ylabel="decode", xlim=(2e-4, 0.7), ylim=(0, None))
        axis.spines[["top", "right"]].set_visible(False)
    handles = dict(zip(*axes[0, 0].get_legend_handles_labels()[::-1], strict=True))
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=2, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    runs = [json.loads(path.read_text()) for path in args.figures]
    figure = trade_offs(runs) if "formats" in runs[0] else speeds(runs)
    title = "Tokens a second: {processor}, {instruction_set}, {threads} threads"
    figure.suptitle(title.format(**runs[0]["machine"]))
    figure.savefig(args.output, dpi=110)


if __name__ == "__main__":
    main()
