"""Writes the parts of the docs that follow from code: `python -m tests.support.pages`."""

from pathlib import Path

from tests.support import reasoning_parsers, tool_parsers
from tests.support.with_vllm import patch_tables, worked_example

DOCS = Path(__file__).parents[2] / "docs"
# Each part stands between the comments `<!-- NAME -->` and `<!-- end of NAME -->`.
PARTS = {
    "automaton.md": {"program": worked_example.program, "masks": worked_example.masks},
    "parsers.md": {
        "tool parsers": tool_parsers.markdown,
        "reasoning parsers": reasoning_parsers.markdown,
    },
    "patches.md": {"features": patch_tables.costs, "patch points": patch_tables.points},
}


def regenerated(name):
    page = (DOCS / name).read_text()
    for part, markdown in PARTS[name].items():
        start = f"<!-- {part} -->"
        before = page[: page.index(start)]
        after = page[page.index(f"<!-- end of {part} -->") :]
        page = f"{before}{start}\n{markdown()}\n{after}"
    return page


if __name__ == "__main__":
    for name in PARTS:
        (DOCS / name).write_text(regenerated(name))
