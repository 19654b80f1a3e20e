"""Names the packages that `make test-gpu` and `make bench-gpu` need, and this Python lacks.

Those two run in the environment that has the user's CUDA frameworks, and install nothing. This file
imports only the standard library, so that it works whatever is missing.
"""

import importlib.util
import sys

NEEDED = {
    "cupy": "cupy-cuda12x[ctk] or cupy-cuda13x[ctk]",
    "torch": "torch",
    "jax": "jax[cuda12] or jax[cuda13]",
    "absl": "absl-py",
    **{name: name for name in ("keras", "h5py", "namex", "optree", "packaging", "rich", "scipy")},
    **{name: name for name in ("cachetools", "joblib", "ml_dtypes", "numpy")},
}
"""By module, the package to install. Neither TensorFlow nor Numba is among them."""


def complaint():
    missing = [name for module, name in NEEDED.items() if not importlib.util.find_spec(module)]
    if not missing:
        return None
    remedy = "Install them, or choose another interpreter with `make PYTHON=...`."
    return f"{sys.executable} lacks these packages: {', '.join(missing)}. {remedy}"


if __name__ == "__main__":
    sys.exit(complaint())
