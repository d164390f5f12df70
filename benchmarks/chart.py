"""Turns the race's output into the table and the chart of docs/benchmarks.md.

usage: python benchmarks/race/race.py | python benchmarks/chart.py
"""

import re
import sys
from pathlib import Path

import matplotlib.pyplot as plt

CHART = Path(__file__).parent.parent / "docs" / "pictures" / "race.png"
ROW = re.compile(r"^(\w+): (over )?([\d.]+)x of ([\d.]+)x; optdsl (\S+) s; (\S+) (\S+);", re.M)


def main() -> None:
    rows = ROW.findall(sys.stdin.read())
    print("| Workload | optdsl (s) | Fastest peer (s) | Ratio | Target |\n|---|---|---|---|---|")
    for name, bound, ratio, target, ours, peer, theirs in rows:
        print(f"| `{name}` | {ours} | {peer}, {theirs} | {bound}{float(ratio):.3g}x | {target}x |")
    names = [row[0] for row in rows]
    ratios, targets = ([float(row[k]) for row in rows] for k in (2, 3))
    figure, axes = plt.subplots(figsize=(7, 1.2 + 0.25 * len(rows)), layout="constrained")
    axes.barh(names, [ratio - 1 for ratio in ratios], left=1, color="tab:blue", label="measured")
    axes.plot(targets, names, "k|", markersize=11, markeredgewidth=2, label="target")
    axes.set(
        xscale="log", xlim=(0.8, None), xlabel="fastest peer's time / optdsl's time, to the same accuracy"
    )
    axes.invert_yaxis()
    axes.legend(loc="upper right")
    figure.savefig(CHART, dpi=90)


if __name__ == "__main__":
    main()
