"""Teaches vLLM's config the backend's name."""

from __future__ import annotations

from functools import cache
from typing import Any, Literal, get_args

from pydantic.dataclasses import rebuild_dataclass

from vllm_structured_plugin.config import BACKEND
from vllm_structured_plugin.integration.shared import patching

_VALIDATOR = "_validate_structured_output_config"


@cache
def install() -> None:
    config = patching.find("vllm.config.structured_outputs:StructuredOutputsConfig")
    field = config.__dataclass_fields__.get("backend")
    validator = config.__pydantic_decorators__.model_validators.get(_VALIDATOR)
    if not field or not get_args(field.type) or not validator:
        raise patching.misfit("StructuredOutputsConfig no longer lists and checks its backends")
    stock = validator.func

    def validate(self: Any) -> Any:
        if self.backend != BACKEND:
            return stock(self)
        from vllm_structured_plugin.integration.startup import triggers

        triggers.install()  # or fail here: vLLM takes a name that it does not know as "auto"
        return self

    names = Literal[(*get_args(field.type), BACKEND)]  # type: ignore[valid-type]
    field.type = config.__annotations__["backend"] = names
    config.__pydantic_fields__["backend"].annotation = names
    validator.func = validate
    rebuild_dataclass(config, force=True)
