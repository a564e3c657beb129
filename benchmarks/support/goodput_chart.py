"""The chart of goodput against the ITL target."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

Goodputs = Mapping[str, Mapping[str, Sequence[float]]]
"""By workload and then by server: the goodput at each ITL target."""

_STYLES = (("#0072b2", "o"), ("#009e73", "s"), ("#e69f00", "^"), ("#555555", "D"))


def draw(goodputs: Goodputs, itls_s: Sequence[float], idle_step_s: float, path: Path) -> None:
    figure = Figure((4.6 * len(goodputs), 3.6), dpi=130, layout="constrained")
    panels = figure.subplots(1, len(goodputs), squeeze=False, sharey=True)[0]
    ticks = [f"{itl_s * 1e3:.0f} ms\n{itl_s / idle_step_s:.2g} idle steps" for itl_s in itls_s]
    for axes, (workload, servers) in zip(panels, goodputs.items(), strict=True):
        for (server, rates), (colour, marker) in zip(servers.items(), _STYLES, strict=False):
            axes.plot(itls_s, rates, color=colour, marker=marker, label=server, clip_on=False)
        axes.set(title=workload, xscale="log", xlabel="ITL target at p99")
        axes.set_xticks(itls_s, ticks)
        axes.xaxis.set_minor_locator(NullLocator())
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="#e6e6e6")
    panels[0].set(ylabel="Goodput, requests/s", ylim=(0, None))
    fullest = max(panels, key=lambda axes: len(axes.lines))
    figure.legend(handles=fullest.lines, loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path)
