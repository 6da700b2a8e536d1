"""Has mypy report an attribute of a vLLM class that the start-up check does not know of."""

from functools import partial

from mypy.plugin import Plugin

from vllm_structured_plugin.integration.shared.attributes import USED

PACKAGE = "vllm_structured_plugin"
# The CPU engine is no part of a server, and any test that starts it shows whether it fits.
EXEMPT = (f"{PACKAGE}.integration.cpu_engine", f"{PACKAGE}.integration.demo_engine")
LISTED = {
    f"{owner.replace(':', '.')}.{name}" for owner, names in USED.items() for name in names.split()
}


class ListedAttributes(Plugin):
    def get_attribute_hook(self, fullname):
        return partial(_report_attribute, fullname) if _is_unlisted(fullname) else None

    def get_class_attribute_hook(self, fullname):
        """Such as the members of an enum."""
        return self.get_attribute_hook(fullname)

    def get_method_hook(self, fullname):
        return partial(_report_method, fullname) if _is_unlisted(fullname) else None

    def report_config_data(self, ctx):
        """So that our modules are checked again when the list changes."""
        return sorted(LISTED) if ctx.id.startswith(PACKAGE) else None


def _is_unlisted(fullname):
    return fullname.startswith("vllm.") and not fullname.endswith("__") and fullname not in LISTED


def _report_attribute(fullname, ctx):
    _report(fullname, ctx)
    return ctx.default_attr_type


def _report_method(fullname, ctx):
    _report(fullname, ctx)
    return ctx.default_return_type


def _report(fullname, ctx):
    module = ctx.api.tree.fullname
    if module.startswith(PACKAGE) and not module.startswith(EXEMPT):
        ctx.api.fail(f"Add {fullname} to integration/shared/attributes.py", ctx.context)


def plugin(version):
    return ListedAttributes
