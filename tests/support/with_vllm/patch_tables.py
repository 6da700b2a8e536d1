"""The features and their patch points, as the tables of docs/patches.md."""

from vllm_structured_plugin.integration.compat import features, patch_points

POINTS = {
    name: point
    for name, point in vars(patch_points).items()
    if isinstance(point, patch_points.PatchPoint)
}


def costs():
    lines = ["| feature | if it is lost |", "| --- | --- |"]
    lines += [f"| {feature.name} | {feature.cost} |" for feature in features.ALL]
    return "\n".join(lines)


def points():
    lines = ["| feature | in vLLM | why it is patched |", "| --- | --- | --- |"]
    for feature in features.ALL:
        for index, point in enumerate(feature.patches):
            name = "" if index else f" {feature.name}"
            lines.append(f"|{name} | `{point.target.partition(':')[2]}` | {point.why} |")
    return "\n".join(lines)
