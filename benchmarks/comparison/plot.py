"""The plot of moekit's speed over the best peer."""

import io

import matplotlib
from matplotlib.figure import Figure

from comparison.cells import Cell, by_shape
from comparison.tables import rival


def speed_plot(cells: list[Cell], title: str) -> str:
    """As SVG, with the same text for the same cells."""
    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.axhline(1, color="black", linewidth=1)
    for group in by_shape(cells):
        if points := [(cell.tokens, speed) for cell in group if (speed := cell.speed)]:
            axes.plot(*zip(*points, strict=True), marker="o", label=group[0].shape)
    counts = sorted({cell.tokens for cell in cells})
    axes.set(xscale="log", xlabel="Tokens", ylabel=f"Speed over {rival(cells)}", title=title)
    axes.set_xticks(counts, [f"{count:,}" for count in counts])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": title}):
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()
