"""Shows the keywords that hide behind `**settings` to `help()` and to notebooks."""

import inspect
from collections.abc import Callable
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

# These fields take more than they store.
GIVEN_AS = {
    "region": "Collection[float] | None",  # no iterator, as a batch reads it for each image
    "pages": "str | int | Collection[int] | None",
    "start": "float | str | None",
    "end": "float | str | None",
    "corrections": "str | Path | Sequence[str | Path]",
}


class Keyword(NamedTuple):
    name: str
    kind: str  # its annotation, as source
    default: object
    meaning: str


@cache
def keywords_of(schema: type[BaseModel]) -> list[Keyword]:
    hints = get_type_hints(schema)  # without pydantic's constraints
    return [
        Keyword(name, GIVEN_AS.get(name) or _written(hints[name]), field.default, field.description or "")
        for name, field in schema.model_fields.items()
    ]


def _written(hint: Any) -> str:
    if get_origin(hint) in (Union, UnionType):
        return " | ".join(map(_written, get_args(hint)))
    if get_origin(hint) not in (None, Literal):
        return f"{get_origin(hint).__name__}[{', '.join(map(_written, get_args(hint)))}]"
    return "None" if hint is NoneType else str(hint).removeprefix("typing.") if get_origin(hint) else hint.__name__


def takes(*schemas: type[BaseModel]) -> Callable[[FunctionT], FunctionT]:
    """Adds the schemas' fields to a function's signature and docstring. The function itself stays as it is."""
    keywords = [each for schema in schemas for each in keywords_of(schema)]
    added = [
        inspect.Parameter(each.name, inspect.Parameter.KEYWORD_ONLY, default=each.default, annotation=each.kind)
        for each in keywords
    ]
    listing = "".join(f"\n    {each.name}: {each.meaning}" for each in keywords)

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)
        *own, rest = signature.parameters.values()
        function.__signature__ = signature.replace(parameters=[*own, *added, rest])
        function.__doc__ = f"{inspect.getdoc(function) or ''}\n\nKeyword Args:{listing}".lstrip()
        return function

    return decorate
