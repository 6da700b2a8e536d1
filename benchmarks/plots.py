"""Draws the results of `benchmarks.masks`."""

from matplotlib.figure import Figure

COLOURS = {"structured_plugin": "#d1495b", "xgrammar": "#00798c", "guidance": "#8d96a3"}


def draw(results, memory, folder):
    _steps(results).savefig(folder / "steps.png", dpi=110)
    _workloads(results, memory).savefig(folder / "workloads.png", dpi=110)


def _distinct(results, key):
    return list(dict.fromkeys(row[key] for row in results))


def _steps(results):
    workload, widths = results[0]["workload"], _distinct(results, "drafts")
    figure = Figure((4.5 * len(widths), 3.6), layout="constrained")
    for axes, width in zip(
        figure.subplots(1, len(widths), sharey=True, squeeze=False)[0], widths, strict=True
    ):
        for backend, colour in COLOURS.items():
            rows = [
                r
                for r in results
                if (r["backend"], r["workload"], r["drafts"]) == (backend, workload, width)
            ]
            batches = [row["batch"] for row in rows]
            axes.loglog(
                batches, [row["ms_per_step"] for row in rows], "o-", color=colour, label=backend
            )
        axes.set(
            title=f"{width} drafts",
            xlabel="requests in the step",
            xticks=batches,
            xticklabels=batches,
        )
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("ms a step on the scheduler thread")
    figure.axes[0].legend(frameon=False)
    return figure


def _workloads(results, memory):
    """Each workload at its batch size nearest to 256, with the most drafts."""
    names, width = _distinct(results, "workload"), max(_distinct(results, "drafts"))
    titles = {
        "us_per_row": "µs a row",
        "ms_p99_step": "ms, 99th-percentile step",
        "ms_to_admit": "ms to admit",
    }
    figure = Figure((13, 3.6), layout="constrained")
    *panels, last = figure.subplots(1, 4)
    for axes, (key, title) in zip(panels, titles.items(), strict=True):
        for offset, (backend, colour) in enumerate(COLOURS.items(), -1):
            for place, name in enumerate(names):
                rows = [
                    r
                    for r in results
                    if (r["backend"], r["workload"], r["drafts"]) == (backend, name, width)
                ]
                if rows:
                    row = min(rows, key=lambda row: abs(row["batch"] - 256))
                    axes.bar(place + offset * 0.27, row[key], 0.27, color=colour)
        axes.set(title=f"{title}, {width} drafts", xticks=range(len(names)), xticklabels=names)
    last.bar(list(memory), memory.values(), color=[COLOURS[name] for name in memory])
    last.set_title("MiB of memory added")
    return figure
