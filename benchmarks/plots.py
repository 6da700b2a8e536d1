"""Draws the results of `benchmarks.masks`."""

from matplotlib.figure import Figure

COLOURS = {"structured_plugin": "#d1495b", "xgrammar": "#00798c", "guidance": "#8d96a3"}
_BAR_WIDTH = 0.27
_BAR_BATCH = 256  # a workload's bars show its batch size that is nearest to this


def draw(rows, memory, folder):
    first_workload = _where(rows, workload=rows[0]["workload"])
    _steps(first_workload, "on the scheduler thread").savefig(folder / "steps.png", dpi=110)
    _workloads(rows, memory).savefig(folder / "workloads.png", dpi=110)


def draw_handover(rows, folder):
    _steps(rows, "from fill to worker").savefig(folder / "handover.png", dpi=110)


def _distinct(rows, column):
    return list(dict.fromkeys(row[column] for row in rows))


def _where(rows, **wanted):
    return [row for row in rows if all(row[column] == wanted[column] for column in wanted)]


def _steps(rows, what):
    """Time a step against batch size: a panel for each number of drafts."""
    widths = _distinct(rows, "drafts")
    batches = _distinct(rows, "batch")
    figure = Figure((4.5 * len(widths), 3.6), layout="constrained")
    (panels,) = figure.subplots(1, len(widths), sharey=True, squeeze=False)
    for axes, width in zip(panels, widths, strict=True):
        for backend, colour in COLOURS.items():
            line = _where(rows, backend=backend, drafts=width)
            sizes = [row["batch"] for row in line]
            times = [row["ms_per_step"] for row in line]
            axes.loglog(sizes, times, "o-", color=colour, label=backend)
        axes.set(
            title=f"{width} drafts",
            xlabel="requests in the step",
            xticks=batches,
            xticklabels=batches,
        )
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel(f"ms a step, {what}")
    panels[0].legend(frameon=False)
    return figure


def _workloads(rows, memory):
    """Bars for each workload, with the most drafts."""
    names = _distinct(rows, "workload")
    width = max(_distinct(rows, "drafts"))
    titles = {
        "us_per_row": "µs a row",
        "ms_p99_step": "ms, 99th-percentile step",
        "ms_to_admit": "ms to admit",
    }
    figure = Figure((13, 3.6), layout="constrained")
    *panels, memory_panel = figure.subplots(1, len(titles) + 1)
    for axes, (column, title) in zip(panels, titles.items(), strict=True):
        for offset, (backend, colour) in enumerate(COLOURS.items(), start=-1):
            for place, name in enumerate(names):
                measured = _where(rows, backend=backend, workload=name, drafts=width)
                if measured:
                    nearest = min(measured, key=lambda row: abs(row["batch"] - _BAR_BATCH))
                    axes.bar(place + offset * _BAR_WIDTH, nearest[column], _BAR_WIDTH, color=colour)
        axes.set(title=f"{title}, {width} drafts", xticks=range(len(names)), xticklabels=names)
    names = [name.removeprefix("structured_") for name in memory]
    memory_panel.bar(names, memory.values(), color=[COLOURS[name] for name in memory])
    memory_panel.set_title("MiB of memory added")
    return figure
