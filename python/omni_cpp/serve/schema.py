"""Reading a client's JSON into typed fields."""

from __future__ import annotations

import json
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError, model_validator

from omni_cpp.serve.faults import Refusal


class Fields(BaseModel):
    """Unknown fields are skipped, and null stands for the default."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


Shape = TypeVar("Shape", bound=Fields)


def parse_object(text: str | bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"the message is not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise Refusal("the message must be a JSON object")
    return value


def read(shape: type[Shape], value: object) -> Shape:
    try:
        return shape.model_validate(value)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        param = ".".join(map(str, first["loc"]))
        cause = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        raise Refusal(f"{param}: {cause}", param=param) from None


def as_parts(content: object) -> object:
    """A message's content may be just its text."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
