"""The list of patch points, as the tables of docs/patches.md."""

from vllm_structured_plugin.integration.shared.patch_points import GROUPS, PatchPoint


def points_of(group):
    return {name: value for name, value in vars(group).items() if isinstance(value, PatchPoint)}


def markdown():
    lines = []
    for group in GROUPS:
        lines += [f"## `{group.__name__}`", "", group.__doc__, ""]
        lines += ["| patch point | in vLLM | why |", "| --- | --- | --- |"]
        for name, point in points_of(group).items():
            attribute = point.target.partition(":")[2]
            lines.append(f"| `{name}` | `{attribute}` | {point.why} |")
        lines.append("")
    return "\n".join(lines)
