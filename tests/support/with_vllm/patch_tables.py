"""The features and their patch points, as the tables of docs/patches.md."""

from collections import defaultdict

from vllm_structured_plugin.integration.compat import features, patch_points

POINTS = {
    name: point
    for name, point in vars(patch_points).items()
    if isinstance(point, patch_points.PatchPoint)
}


def costs():
    """Features whose loss costs the same share a row."""
    names = defaultdict(list)
    for feature in features.ALL:
        if feature in features.PARSERS:
            assert feature.cost.endswith("requests with tools are refused.")
            names["With that parser, requests with tools are refused."].append(feature.name)
        else:
            names[feature.cost].append(feature.name)
    lines = ["| feature | if it is lost |", "| --- | --- |"]
    lines += [f"| {'; '.join(alike)} | {cost} |" for cost, alike in names.items()]
    return "\n".join(lines)


def points():
    """A feature's functions that are patched for the same reason share a row."""
    lines = ["| feature | in vLLM | why it is patched |", "| --- | --- | --- |"]
    for feature in features.ALL:
        targets = defaultdict(list)
        for point in feature.patches:
            targets[point.why].append(f"`{point.target.partition(':')[2]}`")
        for index, (why, alike) in enumerate(targets.items()):
            name = "" if index else f" {feature.name}"
            lines.append(f"|{name} | {', '.join(alike)} | {why} |")
    return "\n".join(lines)
