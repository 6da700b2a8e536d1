"""The alerts and the dashboard in deploy/, against the series that the plugin exposes."""

import json
import re
from collections import defaultdict
from pathlib import Path

import pytest
from prometheus_client import REGISTRY
from ruamel.yaml import YAML

from vllm_structured_plugin.integration.shared import metrics

ROOT = Path(__file__).parent.parent
PREFIX = "structured_plugin_"
ADDED_BY_PROMETHEUS = {"job", "instance"}

(GROUP,) = YAML(typ="safe").load(ROOT / "deploy/prometheus-alerts.yml")["groups"]
DASHBOARD = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())
# Each query, with the text that shows the labels of its result.
ALERTS = {rule["alert"]: (rule["expr"], str(rule["annotations"])) for rule in GROUP["rules"]}
PANELS = {
    f"{panel['title']} {target['refId']}": (target["expr"], target["legendFormat"])
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", ())
}
VARIABLES = {
    variable["name"]: (variable["query"], "")
    for variable in DASHBOARD["templating"]["list"]
    if variable["type"] == "query"
}
QUERIES = ALERTS | PANELS | VARIABLES


@pytest.fixture(scope="module")
def families():
    """The plugin's metrics, as a server has them before its first request."""
    metrics.start_at_zero(metrics.FRONT_END)
    metrics.start_at_zero("engine_0")
    found = [family for family in REGISTRY.collect() if family.name.startswith(PREFIX)]
    assert found
    return found


@pytest.fixture(scope="module")
def exposed(families):
    """The values of each label of each series."""
    series = {}
    for family in families:
        for sample in family.samples:
            labels = series.setdefault(sample.name, defaultdict(set))
            for label, value in sample.labels.items():
                labels[label].add(value)
    return series


def selectors(query):
    """Return the name and the label matchers of each series that the query reads."""
    return re.findall(rf"\b({PREFIX}\w+)(?:\{{(.*?)\}})?", query)


@pytest.mark.parametrize("name", QUERIES)
def test_a_query_uses_only_series_and_labels_that_exist(exposed, name):
    query, text = QUERIES[name]
    grouped = re.findall(r"\w+", " ".join(re.findall(r"\bby \((.*?)\)", query)))
    shown = re.findall(r"\{\{ ?(?:\$labels\.)?(\w+)", text)
    assert selectors(query)
    for series, matchers in selectors(query):
        assert series in exposed
        assert {*grouped, *shown} <= {*exposed[series], *ADDED_BY_PROMETHEUS}
        for label, values in re.findall(r'(\w+)[=!~]+"(.*?)"', matchers):
            if label not in ADDED_BY_PROMETHEUS:
                assert set(values.split("|")) <= exposed[series].get(label, set())
    if "sum" in query:
        assert set(shown) <= set(grouped)


def test_every_metric_is_on_the_dashboard(families):
    plotted = {series for query, _ in PANELS.values() for series, _ in selectors(query)}
    missing = [
        family.name
        for family in families
        if plotted.isdisjoint(sample.name for sample in family.samples)
    ]
    assert missing == []


def test_every_metric_and_reason_is_documented(families, exposed):
    page = (ROOT / "docs/operating.md").read_text()
    names = {family.name.removeprefix(PREFIX) for family in families}
    names |= exposed[f"{PREFIX}refusals_total"]["reason"]
    assert [name for name in names if not re.search(rf"`{name}(_total)?[`{{]", page)] == []
