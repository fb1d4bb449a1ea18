"""The page's charts, as SVG."""

import io
import warnings
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from commcheck._cli.bench.report.table import link_label
from commcheck._cli.bench.results import CaseResult, Pairs
from commcheck._cli.numbers import format_size

_COLOURS = ("#1f66b0", "#d9730d")
_FAULT = "#d0021b"
_LABELLED_CELLS = 12
_LABELLED_TICKS = 48
# Host names are not formulas, whatever characters they hold.
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.titlesize": 10,
}


@rc_context(_STYLE)
def curves(results: list[CaseResult]) -> bytes:
    figure = Figure(figsize=(10, 3), layout="constrained")
    latency, bandwidth = figure.subplots(1, 2)
    variants = dict.fromkeys(result.variant for result in results)
    for variant, colour in zip(variants, _COLOURS, strict=False):
        own = [result for result in results if result.variant == variant]
        sizes = [result.case.size_bytes for result in own]
        medians = [result.median_us for result in own]
        latency.plot(sizes, medians, "o-", color=colour, markersize=3, label=variant)
        latency.fill_between(
            sizes, medians, [r.p99_us for r in own], color=colour, alpha=0.15, lw=0
        )
        speeds = [result.busbw_gbs for result in own]
        bandwidth.plot(sizes, speeds, "o-", color=colour, markersize=3, label=variant)
    if bad := [result for result in results if result.wrong or result.corruption_errors]:
        points = [result.case.size_bytes for result in bad], [result.median_us for result in bad]
        latency.plot(*points, "x", color=_FAULT, markersize=9, mew=2, label="wrong data")
    latency.set(title="Latency (µs): median, shaded up to p99", yscale="log")
    latency.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    latency.yaxis.set_minor_formatter(NullFormatter())
    low, high = np.log10(latency.get_ylim())
    latency.set_ylim(10 ** np.floor(low), 10 ** np.ceil(high))
    bandwidth.set(title="Bus bandwidth (GB/s)", ylim=(0, None))
    for axes in (latency, bandwidth):
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_locator(LogLocator(base=2, numticks=8))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: format_size(size)))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    return _svg(figure)


@rc_context(_STYLE)
def heat_map(pairs: Pairs) -> bytes:
    count = len(pairs.ends)
    grid = np.full((count, count), np.nan)
    for link in pairs.links:
        grid[link.sender, link.receiver] = link.bandwidth_gbs
    side = min(2.5 + 0.55 * count, 9)
    figure = Figure(figsize=(1.25 * side, side))  # the picture grows around it to fit the names
    axes = figure.subplots()
    image = axes.imshow(grid, cmap="Blues", vmin=0, interpolation="none")
    figure.colorbar(image, label="GB/s", shrink=0.8)
    ticks = range(0, count, -(-count // _LABELLED_TICKS))
    names = [pairs.ends[tick].name for tick in ticks]
    axes.set_xticks(ticks, names, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(ticks, names)
    axes.set(xlabel="receiver", ylabel="sender")
    for link in pairs.links:
        if link.slow or link.wrong:
            corner = (link.receiver - 0.46, link.sender - 0.46)
            width = min(2, 30 / count)
            axes.add_patch(Rectangle(corner, 0.92, 0.92, fill=False, color=_FAULT, lw=width))
        if count <= _LABELLED_CELLS:
            colour = "white" if link.bandwidth_gbs > 0.6 * np.nanmax(grid) else "black"
            label = link_label(link).replace(" ", "\n")
            axes.text(link.receiver, link.sender, label, ha="center", va="center", color=colour)
    return _svg(figure)


def _svg(figure: Figure) -> bytes:
    output = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, in its own fonts
        figure.savefig(output, format="svg", bbox_inches="tight")
    return output.getvalue()
