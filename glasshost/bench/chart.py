"""Rows as a picture."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from glasshost.bench.rows import Row


def draw(rows: Sequence[Row], title: str, path: Path) -> None:
    """One panel for each peer: each row's ratio, a tick where it must reach, and a line at 1."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row.peer, []).append(row)
    heights = [len(group) + 2 for group in groups.values()]
    figure = Figure(figsize=(9, 1 + 0.22 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(groups), squeeze=False, height_ratios=heights)[:, 0]
    for panel, (peer, group) in zip(panels, groups.items(), strict=True):
        colours = ["tab:red" if row.missed else "tab:blue" for row in group]
        bars = panel.barh([row.work for row in group], [row.ratio for row in group], color=colours)
        panel.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
        musts = [(row.must, place) for place, row in enumerate(group) if row.must]
        panel.scatter([x for x, _ in musts], [y for _, y in musts], marker="|", color="black")
        panel.axvline(1, color="grey", linestyle=":")
        panel.margins(x=0.1)
        panel.set(xlabel=f"speed, relative to {peer}", ylim=(len(group) - 0.5, -0.5))
    figure.suptitle(title)
    figure.savefig(path)
