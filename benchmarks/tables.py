"""Prints results as Markdown, ready for docs/benchmarks.md."""


def print_table(header, rows):
    print()
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(_cell, row))} |")


def _cell(value):
    return f"{value:.2f}" if isinstance(value, float) else str(value)
