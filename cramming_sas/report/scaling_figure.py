"""The report's figure of the loss against compute."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator

from .plotting import FigureInfo, create_figure, get_color, get_line_style, select_time_unit
from .rows import format_scientific
from .scaling import FLOPS, TIME, Resource, ScalingCurve

# An axis that spans more than this ratio is labelled only at powers of ten.
MAX_SUBDIVIDED_RATIO = 100


def draw_scaling(curves: list[ScalingCurve], directory: Path) -> FigureInfo:
    unit, seconds_per_unit = select_time_unit(max(row.seconds or 0 for curve in curves for row in curve.rows))
    with create_figure(directory / "scaling", 2, scale=1.2) as (flops_axes, time_axes):
        time_axes.sharey(flops_axes)
        _draw_panel(flops_axes, curves, FLOPS, 1)
        _draw_panel(time_axes, curves, TIME, seconds_per_unit)
        flops_axes.set_xlabel("training FLOPs")
        time_axes.set_xlabel(unit)
    caption = (
        "Each dot is a run of a block's best row at one size and budget. Lines are power laws, fitted by least squares "
        "on these logarithmic axes. A hollow dot is not fitted, because a cheaper row has a lower loss."
    )
    if len({curve.rows[0].corpus for curve in curves}) > 1:
        caption += (
            " Losses on different corpora do not compare: give every size the same model.vocab_size and data settings."
        )
    return FigureInfo("scaling", "Loss against compute", caption)


def _draw_panel(axes: Axes, curves: list[ScalingCurve], resource: Resource, divisor: float) -> None:
    for index, curve in enumerate(curves):
        color = get_color(index)
        for row, _, is_efficient in curve.list_points(resource):
            x = [(resource.measure(run) or 0) / divisor for run in row.runs.values()]
            y = [run["val_loss"] or 0 for run in row.runs.values()]
            axes.plot(x, y, "o", color=color, markerfacecolor=color if is_efficient else "none", markersize=4)
        x = y = []
        if law := curve.fit_power_law(resource):
            x = [amount / divisor for amount in law.compute_range]
            y = list(map(law.predict_loss, law.compute_range))
        axes.plot(x, y, color=color, linestyle=get_line_style(index), label=_format_label(curve))
    axes.set(xscale="log", yscale="log", ylabel="validation loss")
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1,) if high > MAX_SUBDIVIDED_RATIO * low else (1, 2, 5)))
    axes.yaxis.set_major_locator(MaxNLocator(6))
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(lambda value, _: format_scientific(value, ".4g"))
    axes.minorticks_off()


def _format_label(curve: ScalingCurve) -> str:
    exponents = [f"{law.slope:.3f} in {each.name}" for each in (FLOPS, TIME) if (law := curve.fit_power_law(each))]
    return curve.label + (f": exponent {', '.join(exponents)}" if exponents else "")
