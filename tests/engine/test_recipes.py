"""The programs of docs/recipes.md, each run in a process of its own. Only the URL is replaced."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from harness.server import running
from harness.text import record

pytestmark = pytest.mark.engine

PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
URL = "http://localhost:8000"
PROGRAMS = dict(re.findall(r"^## ([^\n]*).*?^```python\n(.*?)^```", PAGE, re.M | re.S))


PERSON = record(
    name={"type": "string", "pattern": "^[A-Z][a-z]+$"},
    age={"type": "integer", "minimum": 0, "maximum": 120},
)
FORECAST = record(city={"enum": ["Lima", "Oslo", "Pune"]}, days={"enum": [*range(1, 8)]})
PLACE = record(country={"enum": ["Spain", "Italy", "Germany"]})
STORY = record(title={"type": "string"}, text={"type": "string"})
COLORS = {
    "type": "array",
    "items": {"enum": ["red", "green", "blue", "yellow"]},
    "uniqueItems": True,
    "minItems": 3,
}
# For each recipe, the text that it prints first, and the schema of the JSON that follows.
PRINTS_JSON = {
    "Parse into a Pydantic model": ("", PERSON),
    "Call a tool": ("get_forecast ", FORECAST),
    "Stream an answer": ("", COLORS),
    "Get valid JSON within `max_tokens`": ("finish_within_budget ", STORY),
    "See where the mask overruled the model": ("/country wanted France: ", PLACE),
    "Use `transformers`": ("", PERSON),
}
OFFLINE = "Run a batch offline"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The server that the page's own command starts."""
    (command,) = re.findall(r"^```sh\nvllm serve (.*?)^```", PAGE, re.M | re.S)
    model, *flags = shlex.split(command.replace("\\\n", " "))
    with running(tmp_path_factory.mktemp("server") / "log", *flags, model=model) as started:
        yield started


@pytest.fixture
def printed_by(request, tmp_path):
    def run(heading):
        program = PROGRAMS[heading]
        if URL in program:
            program = program.replace(URL, request.getfixturevalue("server").url)
        script = tmp_path / "recipe.py"
        script.write_text(program)
        done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_every_program_on_the_page_is_run():
    assert set(PROGRAMS) == {*PRINTS_JSON, OFFLINE}
    assert PAGE.count("```python") == len(PROGRAMS)


def test_the_offline_recipe_prints_a_date_for_each_prompt(printed_by):
    lines = printed_by(OFFLINE).splitlines()  # vLLM logs to the same stream
    dates = [line.removeprefix("date: ") for line in lines if line.startswith("date: ")]
    assert len(dates) == 2
    assert all(re.fullmatch(r"\d{4}-\d{2}-\d{2}", date) for date in dates), dates


@pytest.mark.parametrize("heading", PRINTS_JSON)
def test_a_recipe_prints_json_that_fits_its_schema(printed_by, heading):
    prefix, schema = PRINTS_JSON[heading]
    printed = printed_by(heading)
    assert printed.startswith(prefix)
    jsonschema.validate(json.loads(printed.removeprefix(prefix)), schema)
