"""Names of types and of layers, for the tools that work on whole models."""

from collections.abc import Mapping
from typing import Any


def get_qualified_name(definition: Any) -> str:
    """Identifies another library's class or function without importing that library."""
    return f"{getattr(definition, '__module__', '')}.{getattr(definition, '__qualname__', '')}"


def format_layers(descriptions: Mapping[str, str]) -> str:
    """An indented line for each description, with the names of the layers that it applies to."""
    names: dict[str, list[str]] = {}
    for name, description in descriptions.items():
        names.setdefault(description, []).append(name or "the model")
    return "".join(f"\n  {description}: {', '.join(group)}" for description, group in names.items())
