"""The sampling fields of every protocol, which derive from the options of `Sampling`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, Field, create_model

from omni_cpp import Sampling, sampling_options

# It multiplies a request's memory and time beyond what it was admitted for.
NOT_FOR_CLIENTS = {"flow_steps"}

Shape = TypeVar("Shape", bound=BaseModel)


def sampling_fields(
    leave_out: Collection[str] = (), **aliases: Sequence[str]
) -> Callable[[type[Shape]], type[Shape]]:
    """Gives a class a field for each option that it does not declare itself.

    `aliases` are a protocol's own names for an option, beside the library's.
    """

    def add_to(shape: type[Shape]) -> type[Shape]:
        added: dict[str, Any] = {}
        for option in sampling_options():
            name = option.name
            if name not in (*shape.model_fields, *leave_out, *NOT_FOR_CLIENTS):
                kind: Any = Literal[tuple(option.choices)] if option.choices else option.kind
                bounds: Any = (
                    {"ge": option.least, "le": option.most} if kind in (int, float) else {}
                )
                names = AliasChoices(*aliases.get(name, ()), name)
                added[name] = (kind | None, Field(None, validation_alias=names, **bounds))
        return create_model(shape.__name__, __base__=shape, **added)

    return add_to


def sampling_of(*layers: BaseModel | Sampling, **overrides: Any) -> Sampling:
    """What the layers have set, each over the one before."""
    names = {option.name for option in sampling_options()}
    values: dict[str, Any] = {}
    for layer in (*(vars(each) for each in layers), overrides):
        values |= {name: value for name, value in layer.items() if value is not None}
    return Sampling(**{name: values[name] for name in names & set(values)})
