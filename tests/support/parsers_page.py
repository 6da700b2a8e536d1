"""Writes the tables of docs/parsers.md: `python -m tests.support.parsers_page`."""

from pathlib import Path

from tests.support import reasoning_parsers, tool_parsers

PAGE = Path(__file__).parents[2] / "docs" / "parsers.md"
# Each stands between the comments `<!-- NAME -->` and `<!-- end of NAME -->`.
TABLES = {"tool parsers": tool_parsers.markdown, "reasoning parsers": reasoning_parsers.markdown}


def regenerated(page: str) -> str:
    for name, markdown in TABLES.items():
        start, end = f"<!-- {name} -->", f"<!-- end of {name} -->"
        before, after = page[: page.index(start)], page[page.index(end) :]
        page = f"{before}{start}\n{markdown()}\n{after}"
    return page


if __name__ == "__main__":
    PAGE.write_text(regenerated(PAGE.read_text()))
