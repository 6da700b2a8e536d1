"""What the plugin assumes of vLLM, and what it does when an assumption fails.

A *misfit* is a part of vLLM that is not as a feature expects. It costs that feature and no other.

    features.py      the features, each with all that it needs of vLLM and the cost of losing it
    patch_points.py  the functions that are patched
    methods.py       the methods that are overridden, and the private ones that are called
    attributes.py    the attributes that are used
    versions.py      the tested versions, and all that differs between them
    checks.py        finds a feature's misfits
    source.py        reads a definition from vLLM's source, without importing it
    imports.py       lists what our own modules import from vLLM
    patching.py      patches one function
    installation.py  installs features whole, and reports those that are lost
    fingerprints.py  tells which functions have changed since the tested versions
"""
