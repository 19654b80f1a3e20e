"""Builds an environment for each supported platform, and tests the CPU kernels in it.

This needs Linux on x86 and micromamba. Arm runs under QEMU and Windows under Wine. A platform whose
programs are missing is reported as not run.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tests import runner

ROOT = Path(__file__).parents[1]
HOME = ROOT / ".venv-platforms"
BACKENDS = ("tensorflow", "jax", "torch")
TESTS = [
    "tests/ops/test_conformance.py::test_known_case",
    "tests/ops/test_conformance.py::test_random_cases_compiled",
    "tests/ops/test_special_values.py::test_nan_can_be_skipped",
    "tests/keras/test_training.py::test_fit_runs_the_numba_kernels_forward_and_backward",
    "tests/keras/test_fixtures.py::test_a_file_gives_a_rebuilt_model_its_regions_after_a_first_prediction",
]
# Wine's own versions of these lack functions that the wheels call.
WINDOWS_RUNTIME = (
    "ucrtbase,msvcp140,msvcp140_1,msvcp140_2,msvcp140_atomic_wait,msvcp140_codecvt_ids,"
    "vcruntime140,vcruntime140_1,concrt140,vcomp140"
)


class Platform(NamedTuple):
    python: str
    conda_platform: str = "linux-64"
    wheel_platform: str = "x86_64-manylinux_2_34"
    emulator: tuple[str, ...] = ()
    pins: tuple[str, ...] = ()

    @property
    def is_windows(self):
        return self.conda_platform == "win-64"


PLATFORMS = {
    "python3.12": Platform("3.12"),
    "python3.13": Platform("3.13"),
    "python3.14": Platform("3.14"),
    "arm": Platform(
        "3.12",
        "linux-aarch64",
        "aarch64-manylinux_2_34",
        ("qemu-aarch64-static", "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu"),
        ("torch==2.9.1",),  # later wheels for Arm bring gigabytes of CUDA
    ),
    "windows": Platform("3.12", "win-64", "x86_64-pc-windows-msvc", ("wine",)),
}


def variables(folder, platform):
    found = {"NUMBA_CACHE_DIR": str(folder / "kernels"), "CONDA_OVERRIDE_GLIBC": "2.36"}
    if platform.is_windows:
        found["WINEPREFIX"], found["WINEDEBUG"] = str(folder / "wine"), "-all"
        found["WINEDLLOVERRIDES"] = f"{WINDOWS_RUNTIME}=n,b"
        found["WINEPATH"] = str(folder / "python" / "Library" / "bin")
        found["KMP_AFFINITY"] = "disabled"  # torch's OpenMP would call a function that Wine lacks
    return found


def build(folder, platform):
    """Installs Python and the three backends, and returns the command that starts that Python."""

    def run(*command):
        subprocess.run(command, check=True, env=os.environ | variables(folder, platform))

    prefix = folder / "python"
    python = prefix / ("python.exe" if platform.is_windows else f"bin/python{platform.python}")
    if not python.exists():
        conda = [f"python={platform.python}", *([] if platform.is_windows else ["libstdcxx"])]
        options = "--quiet", "--yes", "--channel=conda-forge", "--prefix", prefix
        run("micromamba", "create", *options, "--platform", platform.conda_platform, *conda)
        if platform.is_windows:
            (prefix / "DLLs" / "_wmi.pyd").unlink()  # `platform` would hang in Wine's WMI
            run("winecfg", "-v", "win10")
    library = "Lib" if platform.is_windows else f"lib/python{platform.python}"
    run(
        *(sys.executable, "-m", "uv", "pip", "install", "--quiet", "--only-binary=:all:"),
        *("--python", sys.executable, "--target", prefix / library / "site-packages"),
        *("--python-version", platform.python, "--python-platform", platform.wheel_platform),
        *("--requirements", ROOT / "pyproject.toml", *(f"--extra={name}" for name in BACKENDS)),
        *("pytest", *platform.pins),
    )
    return [*platform.emulator, str(python)]


def runs(name, platform):
    """A run for each backend: the ops on its tensors, and then the layers, all on the kernels."""
    folder = HOME / name
    python = build(folder, platform)
    for backend in BACKENDS:
        others = [name for name in (*BACKENDS, "numpy", "portable") if name != backend]
        arguments = [*TESTS, "-k", f"not ({' or '.join(others)})"]
        settings = variables(folder, platform) | {"KERAS_BACKEND": backend}
        if (name, backend) == ("arm", "jax"):
            # Under QEMU, a plain `x.sum(1)` crashes in XLA's YNNPACK library.
            settings["XLA_FLAGS"] = "--xla_cpu_experimental_ynn_fusion_type="
        sample = f"--sample={1 if platform.emulator else 4}"
        yield f"{name}, {backend}", runner.Run([*arguments, sample], settings, python)


def main():
    parser = argparse.ArgumentParser("python -m tests.platforms", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PLATFORMS, default=PLATFORMS)
    chosen = {}
    for name in parser.parse_args().only:
        programs = "micromamba", *PLATFORMS[name].emulator[:1]
        if missing := [program for program in programs if not shutil.which(program)]:
            print(f"{name}: not run, because {' and '.join(missing)} cannot be found")
        else:
            chosen.update(runs(name, PLATFORMS[name]))
    return runner.run_all(chosen) if chosen else "No platform could be built."


if __name__ == "__main__":
    sys.exit(main())
