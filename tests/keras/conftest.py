import keras

_ONLY_ON = {
    "test_processes.py": "jax",  # it starts a process for each backend itself
    "test_layer_docstrings.py": "torch",  # no backend changes them
    "test_ragged.py": "tensorflow",
    "test_torch_modules.py": "torch",
}

collect_ignore = [name for name, only in _ONLY_ON.items() if only != keras.backend.backend()]
