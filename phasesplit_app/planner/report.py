"""Renders a plan as a self-contained HTML page, with a chart of the simulated splits."""

from matplotlib.ticker import MaxNLocator

from phasesplit_app.files.pages import render_page
from phasesplit_app.loadtest.reporting import charts
from phasesplit_app.planner import summary
from phasesplit_app.planner.plan import Plan
from phasesplit_app.planner.search import Candidate


def render_plan(plan: Plan) -> str:
    return render_page("planner/report.html", plan=plan, summary=summary, svg=_chart(plan))


def _chart(plan: Plan) -> str:
    figure, (axes,) = charts.new_figure(columns=1, row_inches=4)
    answer, by_cost = plan.answer, bool(plan.asked_rate)

    def place(candidate: Candidate) -> tuple[int, float]:
        if by_cost:
            return candidate.layout.decode, candidate.price_per_hour
        return candidate.layout.prefill, candidate.rate

    points = [place(each) for each in answer.splits if each.rate or not by_cost]
    split_colour = charts.colour(0)
    axes.plot([x for x, _ in points], [y for _, y in points], "o-", c=split_colour, label="split")
    if answer.best.rate:
        name, ring = answer.best.layout.name, {"fillstyle": "none", "markersize": 14}
        axes.plot(*place(answer.best), "o", c=split_colour, label=f"best: {name}", **ring)  # type: ignore[arg-type]
    for index, candidate, style in ((1, answer.unsplit, "--"), (2, answer.unchunked, ":")):
        if candidate.rate or not by_cost:
            colour, label = charts.colour(index), candidate.layout.name
            axes.axhline(place(candidate)[1], color=colour, linestyle=style, label=label)
    if by_cost:
        title = f"{summary.label(plan)} cost of {plan.asked_rate:g} requests/s"
        unit = "$" if plan.cost_unit == "USD" else plan.cost_unit
        axes.set(title=title, xlabel="decode machines", ylabel=f"{unit} per hour")
    else:
        title = f"{summary.label(plan)} goodput"
        axes.set(title=title, xlabel="prefill machines", ylabel="requests/s")
    axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.legend(loc="outside lower center", ncols=2)
    return charts.as_svg(figure)
