"""Registers the layers with `keras.saving`, whether Keras or this package is imported first."""

import copy
import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_LAYERS = "keras_pooling.layers"


class _KerasImportHook:
    """An import finder that imports the layers right after Keras, and then uninstalls itself."""

    searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "keras" or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None and spec.loader is not None:
            # The loader of a zip file also serves the other modules in it, so it is not changed.
            spec.loader = copy.copy(spec.loader)
            load_keras = spec.loader.exec_module

            def load_keras_and_layers(module: ModuleType) -> None:
                load_keras(module)
                sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
                importlib.import_module(_LAYERS)

            spec.loader.exec_module = load_keras_and_layers  # type: ignore[method-assign]
        return spec


def register_layers_with_keras() -> None:
    if sys.modules.get("keras") is not None:
        importlib.import_module(_LAYERS)
    else:
        sys.meta_path.insert(0, _KerasImportHook())
