"""The package as pip installs it, used away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "keras_pooling"

OPS = """
import json, numpy as np, keras_pooling
x = np.array([1, 5, -3, -2], "float32").reshape(1, 4, 1)
pooled = keras_pooling.ops.max_pool(x, 2).ravel().tolist()
print(json.dumps([keras_pooling.__file__, keras_pooling.explain(x).split(":")[0], pooled]))
"""

MODEL = """
import keras_pooling, keras, numpy as np
from keras_pooling.layers import FractionalMaxPooling3D
x = np.random.default_rng(0).normal(size=(4, 6, 6, 6, 2))
model = keras.Sequential([keras.layers.Dense(2), FractionalMaxPooling3D(1.5)])
model.compile("sgd", "mse")
losses = model.fit(x, np.ones((4, 4, 4, 4, 2)), epochs=20, verbose=0).history["loss"]
assert losses[-1] < losses[0], losses
model.save("model.keras")
loaded = keras.saving.load_model("model.keras")
np.testing.assert_array_equal(loaded.predict(x, verbose=0), model.predict(x, verbose=0))
"""


def run(*command, cwd, **variables):
    ours = ("NUMBA_", "KERAS_POOLING_", "GIT_", "PYTHONPATH")
    env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    done = subprocess.run(command, cwd=cwd, env=env | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(requirement, folder):
    pip = (sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation")
    run(*pip, "--no-deps", "--no-compile", "--target", "site", requirement, cwd=folder)
    return folder / "site"


def files(package):
    found = [path for path in package.rglob("*") if path.is_file()]
    return {path.relative_to(package) for path in found if "__pycache__" not in path.parts}


def assert_works(site, folder, code="", **variables):
    output = run(sys.executable, "-c", code + OPS, cwd=folder, PYTHONPATH=str(site), **variables)
    wanted = [str(site / "keras_pooling" / "__init__.py"), "numba", [5, -2]]
    assert json.loads(output.splitlines()[-1]) == wanted


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository with the working tree's package, so that building leaves nothing behind."""
    source = tmp_path_factory.mktemp("source")
    shutil.copytree(PACKAGE, source / PACKAGE.name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Package"]):
        run(*git, *command, cwd=source)
    return source


@pytest.fixture(scope="module")
def from_wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    return install(wheel, folder)


@pytest.fixture(scope="module")
def from_git(source, tmp_path_factory):
    return install(f"git+{source.as_uri()}", tmp_path_factory.mktemp("git"))


@pytest.mark.parametrize("route", ["from_wheel", "from_git"])
def test_installation_has_every_file_of_the_package_and_no_other(route, request):
    site = request.getfixturevalue(route)
    installed = files(site / PACKAGE.name)
    assert installed == files(PACKAGE)
    assert Path("py.typed") in installed
    assert any(path.suffix == ".cu" for path in installed)
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == [PACKAGE.name]


@pytest.mark.slow
def test_wheel_trains_saves_and_loads_a_model(from_wheel, tmp_path):
    assert_works(from_wheel, tmp_path, MODEL, KERAS_BACKEND="jax")


def test_installation_from_git_pools(from_git, tmp_path):
    assert_works(from_git, tmp_path)


@pytest.mark.slow_except("False")
@pytest.mark.parametrize("has_home", [True, False])
def test_kernels_run_where_no_cache_can_be_written_beside_them(from_git, tmp_path, has_home):
    site, home = tmp_path / "site", tmp_path / "home"
    shutil.copytree(from_git, site, ignore=shutil.ignore_patterns("__pycache__"))
    # Permissions do not stop root, but nobody can make a folder where a file has its name.
    markers = list(site.rglob("__init__.py"))
    assert markers
    for marker in markers:
        (marker.parent / "__pycache__").touch()
    home.mkdir() if has_home else home.touch()
    before = set(site.rglob("*"))
    for path in before:
        path.chmod(0o555)
    try:
        assert_works(site, tmp_path, HOME=str(home), XDG_CACHE_HOME=str(home / "cache"))
    finally:
        for path in before:
            path.chmod(0o755)
    assert set(site.rglob("*")) == before
    assert any(home.rglob("*.nbi")) == has_home
