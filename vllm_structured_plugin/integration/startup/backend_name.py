"""Adds the backend's name to those that vLLM's config accepts."""

from __future__ import annotations

import pkgutil
from functools import cache
from typing import TYPE_CHECKING, Literal, cast, get_args

from pydantic.dataclasses import rebuild_dataclass

from vllm_structured_plugin.common.errors import IncompatibleVllmError
from vllm_structured_plugin.common.options import BACKEND
from vllm_structured_plugin.integration.compat import features, installation, patch_points

if TYPE_CHECKING:
    from pydantic._internal._dataclasses import PydanticDataclass
    from vllm.config import StructuredOutputsConfig


@cache
def install() -> None:
    """Change the config class and rebuild it, since pydantic has compiled it already."""
    installation.require(patch_points.BACKEND_NAME)
    class_path, _, validator_name = patch_points.BACKEND_NAME.target.rpartition(".")
    config_class = cast("type[PydanticDataclass]", pkgutil.resolve_name(class_path))
    field = config_class.__dataclass_fields__.get("backend")
    validator = config_class.__pydantic_decorators__.model_validators.get(validator_name)
    if not field or not get_args(field.type) or not validator:
        reason = "StructuredOutputsConfig no longer lists and checks its backends."
        raise IncompatibleVllmError(installation.message_about({features.BACKEND: [reason]}))
    stock = validator.func  # which another plugin may have wrapped too

    def validate(self: StructuredOutputsConfig) -> object:
        backend: str = self.backend
        if backend != BACKEND:
            return stock(self)
        from vllm_structured_plugin.integration.startup import triggers

        triggers.install()  # or fail here: vLLM takes a name that it does not know as "auto"
        return self

    names = Literal[(*get_args(field.type), BACKEND)]  # type: ignore[valid-type]  # not static
    field.type = names
    config_class.__annotations__["backend"] = names
    config_class.__pydantic_fields__["backend"].annotation = names  # type: ignore[assignment]
    validator.func = validate
    rebuild_dataclass(config_class, force=True)
