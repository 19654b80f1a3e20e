import keras

_BACKENDS = {
    "test_saved_model.py": ("tensorflow", "jax"),
    "test_tensorflow_graphs.py": ("tensorflow",),
    "test_onnx.py": ("tensorflow", "torch"),
    "test_open_sizes.py": ("tensorflow", "torch"),
    "test_deployment.py": ("tensorflow", "torch"),
    "test_integers.py": ("tensorflow",),
    "test_quantised_error.py": ("tensorflow",),
    "test_litert.py": ("tensorflow",),
    "test_torch_export.py": ("torch",),
    "test_jax_export.py": ("jax",),
}

collect_ignore = [name for name, some in _BACKENDS.items() if keras.backend.backend() not in some]
