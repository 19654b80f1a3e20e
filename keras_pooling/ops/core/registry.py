"""The public ops by name. A `torch.compile` graph can hold a name, but not a function."""

from collections.abc import Callable
from typing import Any

OPS: dict[str, Callable[..., Any]] = {}
