"""Has mypy report an attribute of a vLLM class that the start-up checks do not know of.

It must be listed for the backend, or for a feature that has the module which uses it. Otherwise a
change in vLLM could break a feature that is not checked for it.
"""

from functools import partial

from mypy.plugin import Plugin

from vllm_structured_plugin.integration.compat import features

PACKAGE = "vllm_structured_plugin"
# The CPU engine is no part of a server, and any test that starts it shows whether it fits.
EXEMPT = (f"{PACKAGE}.integration.cpu_engine", f"{PACKAGE}.integration.demo_engine")
OF_PYDANTIC = (".model_copy", ".model_construct", ".model_validate")


def listed_by(feature):
    targets = [need.target for need in (*feature.patches, *feature.methods)]
    for owner, names in feature.attributes.items():
        targets += [f"{owner}.{name}" for name in names.split()]
    inherited = listed_by(feature.builds_on) if feature.builds_on else set()
    return {target.replace(":", ".") for target in targets} | inherited


LISTED = {feature: listed_by(feature) for feature in features.ALL}


def owners_of(module):
    """A feature that lists a package has the modules in it that no other feature lists."""
    for name in (module, module.rpartition(".")[0]):
        if owners := [feature for feature in features.ALL if name in feature.modules]:
            return owners
    return []


class ListedAttributes(Plugin):
    def get_attribute_hook(self, fullname):
        return partial(_report_attribute, fullname) if _is_vllms(fullname) else None

    def get_class_attribute_hook(self, fullname):
        """Such as the members of an enum."""
        return self.get_attribute_hook(fullname)

    def get_method_hook(self, fullname):
        return partial(_report_method, fullname) if _is_vllms(fullname) else None

    def report_config_data(self, ctx):
        """So that our modules are checked again when the lists change."""
        if not ctx.id.startswith(PACKAGE):
            return None
        return [sorted(LISTED[feature]) for feature in (features.BACKEND, *owners_of(ctx.id))]


def _is_vllms(fullname):
    return fullname.startswith("vllm.") and not fullname.endswith(("__", *OF_PYDANTIC))


def _report_attribute(fullname, ctx):
    _report(fullname, ctx)
    return ctx.default_attr_type


def _report_method(fullname, ctx):
    _report(fullname, ctx)
    return ctx.default_return_type


def _report(fullname, ctx):
    module = ctx.api.tree.fullname
    if not module.startswith(PACKAGE) or module.startswith(EXEMPT):
        return
    candidates = [*owners_of(module), features.BACKEND]
    if not any(fullname in LISTED[feature] for feature in candidates):
        where = f'compat/attributes.py, for "{candidates[0].name}"'
        ctx.api.fail(f"Add {fullname} to {where}", ctx.context)


def plugin(version):
    return ListedAttributes
