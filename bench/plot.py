"""Draws the `budgets` suite of a result file: `python -m bench.plot RESULT.json OUT.png`."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from bench.suites import budgets


def draw(result: Path, out: Path) -> None:
    tables = json.loads(result.read_text())["suites"]["budgets"]["tables"]
    rows = {table["title"]: table["rows"] for table in tables}
    curves, (limits,) = rows[budgets.TITLE], rows[budgets.LIMITS_TITLE]
    shares = [100 * row["share"] for row in curves]

    figure = Figure(figsize=(7.5, 4.6), layout="constrained")
    axes = figure.subplots()
    for name in list(curves[0])[1:]:
        axes.loglog(shares, [1e6 * row[name] for row in curves], marker="o", label=name)
    for name, rate in limits.items():
        axes.axhline(1e6 * rate, color="grey", linestyle=":")
        axes.annotate(name, (10, 1e6 * rate), (0, 4), textcoords="offset points", ha="center")
    axes.set_xticks([1, 3, 10, 30, 100], ["1%", "3%", "10%", "30%", "100%"])
    axes.set(xlabel="cpu_cache, as a share of the table", ylabel="rows per second")
    axes.margins(y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(out, dpi=130)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.plot", description=__doc__)
    parser.add_argument("result", type=Path)
    parser.add_argument("out", type=Path)
    draw(**vars(parser.parse_args()))
