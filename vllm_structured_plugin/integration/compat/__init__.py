"""Lists what the plugin assumes of vLLM, and handles an assumption that fails.

A part of vLLM that is not as a feature expects costs that feature and no other: it is *lost*.

    features.py      lists the features, with what each needs of vLLM and the cost of losing it
    patch_points.py  lists the functions that are patched
    methods.py       lists the methods that are overridden, and the private ones that are called
    attributes.py    lists the attributes that are used
    versions.py      lists the tested versions, and holds all that differs between them
    checks.py        finds a feature's incompatibilities
    source.py        reads vLLM's definitions and our own imports, without importing either
    patching.py      patches one function
    installation.py  installs features whole, and reports those that are lost
    fingerprints.py  tells which functions have changed since the tested versions
"""
