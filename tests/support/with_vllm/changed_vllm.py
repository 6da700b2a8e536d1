"""A copy of the installed vLLM in which some functions have other names, as a release might do."""

import re
import shutil
from pathlib import Path

import vllm

INSTALLED = Path(vllm.__file__).parent
VERSION = "0.99.0"


def write(folder, renames):
    """Each of `renames` is a name, and the files or folders in which it changes.

    Returns the environment in which this copy is the one that is imported.
    """
    copy = folder / "vllm"
    shutil.copytree(INSTALLED, copy, copy_function=lambda file, link: Path(link).symlink_to(file))
    edit(copy / "_version.py", re.escape(vllm.__version__), VERSION)
    for name, places in renames.items():
        files = [file for place in places.split() for file in _python_files(copy / place)]
        # It is followed by one of these where it is defined, called or imported, or is a flag.
        pattern = rf"\b{name}\b(?=[(,:\n]| = True| = False)"
        assert sum(edit(file, pattern, f"{name}_anew") for file in files), name
    return {"PYTHONPATH": str(folder)}


def edit(file, pattern, replacement):
    """Returns how often the pattern was found. The installed file stays as it is."""
    text, count = re.subn(pattern, replacement, file.read_text())
    if count:
        file.unlink()
        file.write_text(text)
    return count


def _python_files(path):
    return sorted(path.rglob("*.py")) if path.is_dir() else [path]
