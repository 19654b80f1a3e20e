"""Runs a suite of tests: the ops once, and all that needs Keras once on each backend."""

import argparse
import os
import sys

from tests import runner
from tests.runner import QUICK_XLA


def ignored(*files):
    return [f"--ignore={file}" for file in files]


def on_each_backend(*arguments, left_out=None, settings=None):
    """`left_out` lists tests of `tests/keras` under a backend's name, or under "all"."""
    runs, left_out = {}, left_out or {}
    for backend in ("tensorflow", "jax", "torch"):
        tests = [*left_out.get("all", ()), *left_out.get(backend, ())]
        variables = {"TF_ENABLE_ONEDNN_OPTS": "1"} if backend == "tensorflow" else {}
        runs[f"keras on {backend}"] = (
            [*arguments, *(f"--deselect=tests/keras/{test}" for test in tests)],
            {"KERAS_BACKEND": backend, **variables, **(settings or {})},
        )
    return runs


# A run is the fields of `runner.Run`. Keras fixes its backend at import,
# so each backend needs a run of its own.
PROPERTIES = "tests/ops/test_properties.py"
OPS = ["tests/ops", "tests/compat", f"--ignore={PROPERTIES}"]
ENGINES = ["tests/engines/test_numba.py", PROPERTIES]
NOTEBOOKS = "tests/project/test_notebooks.py"
EXPORTS = "tests/keras/export"
CUDA = "tests/engines/test_cuda.py"
# The faults of fusion and of vector code show only where the compilers optimise.
LAYERS_CHECKLIST = "tests/keras/test_every_layer.py"
OPS_AS_USERS_RUN_THEM = [
    "tests/ops/test_checklist.py",
    "tests/ops/test_fused.py",
    "tests/engines/test_numba.py",
]
BOUNDS_CHECKED = {**QUICK_XLA, "NUMBA_BOUNDSCHECK": "1", "NUMBA_OPT": "0"}
BACKEND = os.environ.get("KERAS_BACKEND", "jax")
NEED_NEWER_VERSIONS = {
    "all": [
        # An old Keras cannot read the `Embedding`, `Dense` and `Cast` that a newer one saved.
        "test_fixtures.py::test_saved_model_predicts_what_it_did[0.1.0/masked]",
        "test_fixtures.py::test_saved_model_predicts_what_it_did[0.2.0/masked]",
        "test_fixtures.py::test_saved_model_predicts_what_it_did[0.3.0/",
        "test_fixtures.py::test_saved_model_predicts_what_it_did[0.4.0",
        "test_fixtures.py::test_saved_model_predicts_what_it_did[0.5.0",
        "test_fixtures.py::test_a_rebuilt_model_with_weights_predicts_what_it_did[0.1.0]",
        # Its metrics ignore a mask unless there are sample weights.
        "test_pooled_masks.py::test_a_causal_tagger_is_not_scored_on_its_padding",
        # It cannot load TF-IDF weights, and refuses a model with an input that nothing reads.
        "test_copying.py::test_the_vocabulary_of_a_text_vectorizer_is_copied",
        "test_converting.py::test_indices_find_their_way_into_a_nested_model",
        "test_converting.py::test_unpooling_by_any_indices_at_a_fixed_batch_size",
        "test_converting.py::test_unpooling_at_the_head_of_a_chain",
        # Its ops know no `RematScope`, and it has no adaptive layers to count beside ours.
        "test_converted_files.py::test_a_model_that_was_built_in_a_remat_scope",
        "test_gpu_counts.py::test_a_step_costs_about_what_keras_does",
    ],
    "jax": [
        # JAX 0.6's own mean over two long axes is off by 1.2e-5.
        "test_global_pooling.py::test_a_long_mean_does_not_drift[shape0]",
        # In `fit`, an old Keras does not pass a subclass's `training` on to its layers.
        "test_pooled_masks.py::test_in_training_a_handed_mask_is_that_of_the_draw[Subclassed]",
    ],
    "torch": [
        # torch 2.7 exports no Keras layer.
        "test_torch_modules.py::test_an_export_has_the_restored_seed_as_a_constant",
        # An old Keras rematerialises without the mask, and refuses `steps_per_execution`.
        "test_masking.py::test_rematerialised_layer_passes_its_mask_on",
        "test_seeding.py::test_fit_draws_at_each_step_and_inference_stays_fixed[2]",
        # Its own average with "same" padding is wrong, so ours has a twin only at fixed sizes.
        "test_twins.py::test_a_twin_at_unknown_sizes[AveragePooling1D]",
        *(
            "test_keras_parity.py::test_layer_from_a_keras_config_gives_the_result_of_keras"
            f"[windows1-channels_{end}-AveragePooling3D]"
            for end in ("first", "last")
        ),
    ],
}
SUITES = {
    "all": {
        "ops and project": (
            [*OPS, "tests/project", *ignored(NOTEBOOKS, *OPS_AS_USERS_RUN_THEM)],
            QUICK_XLA,
        ),
        **on_each_backend("tests/keras", *ignored(LAYERS_CHECKLIST, EXPORTS), settings=QUICK_XLA),
        "ops and the engine's loops, on default settings": (OPS_AS_USERS_RUN_THEM, {}),
        **{
            f"the checklist of {name}, on default settings": run
            for name, run in on_each_backend(LAYERS_CHECKLIST).items()
        },
        "engines, bounds checked": (ENGINES, BOUNDS_CHECKED),
    },
    # The combinations of parameters, and the long tests, that the other suites leave out.
    "slow": {
        "all but Keras": (["tests", "--ignore=tests/keras", "-m=slow"], {}),
        **on_each_backend("tests/keras", "-m=slow"),
        "notebooks": ([NOTEBOOKS], {}),
    },
    "exports": {
        **on_each_backend(EXPORTS),
        "LiteRT and Core ML from torch": (
            ["tests/keras/export/third_party.py"],
            {"KERAS_BACKEND": "torch", "JAX_ENABLE_X64": "1"},
            [".venv-exports/bin/python"],
        ),
    },
    "cuda": {"CUDA without a GPU": ([CUDA], BOUNDS_CHECKED)},
    "counts": {
        f"XLA from {backend}": (["tests/keras", "-m=xla_gpu"], {"KERAS_BACKEND": backend})
        for backend in ("tensorflow", "jax")
    },
    # A sample of the cases of every test but those that start processes or compile the most.
    "quick": {
        "ops": (
            [
                *OPS,
                "--sample=1",
                "--ignore=tests/ops/test_imports.py",
                "--ignore=tests/ops/test_backends.py",
                "--ignore=tests/ops/test_sharding.py",
                "--ignore=tests/ops/test_portable.py",
                "--ignore=tests/ops/test_forms.py",
                "--ignore=tests/ops/test_exporters.py",
                "--ignore=tests/ops/test_native_programs.py",
                "--ignore=tests/ops/test_caching.py",
                "--ignore=tests/ops/test_torch_compile.py",
                "-k=not (random_cases_compiled or every_pair or forked or logarithm)",
            ],
            QUICK_XLA,
        ),
        f"engine, and keras on {BACKEND}": (
            [
                "tests/engines/test_numba.py",
                "tests/keras",
                "--sample=1",
                "--ignore=tests/keras/export",
                "--ignore=tests/keras/test_converting.py",
                "--ignore=tests/keras/test_processes.py",
                "-k=not (every_loop or overrun)",
            ],
            {"KERAS_BACKEND": BACKEND, **QUICK_XLA},
        ),
    },
    # What needs only the package's own requirements and Dask: no NVRTC, xarray, export or notebook.
    "oldest": {
        # An old torch compiles adaptive pooling anew for each size.
        "ops": (
            [
                *OPS,
                "--ignore=tests/ops/test_dask.py",
                "--ignore=tests/ops/test_forms.py",
                "--ignore=tests/ops/test_exporters.py",
                "--deselect=tests/ops/test_even_regions.py::"
                "test_a_long_axis_of_unknown_size_in_a_graph_with_no_sampler[onnx]",
                "-k=not (one_torch_program_serves_many_sizes or onnx_runtime_agrees)",
            ],
            QUICK_XLA,
        ),
        "engines, bounds checked": (ENGINES, BOUNDS_CHECKED),
        **on_each_backend(
            "tests/keras",
            # The port from torch trains on the demo's digits, and the demo needs Matplotlib.
            *ignored(EXPORTS, "tests/keras/test_porting.py"),
            left_out=NEED_NEWER_VERSIONS,
            settings=QUICK_XLA,
        ),
    },
}


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tests", description=__doc__)
    parser.add_argument("suite", nargs="?", choices=SUITES, default="all")
    parser.add_argument("--jobs", type=int, default=min(4, os.cpu_count()), help="processes")
    options, further = parser.parse_known_args()
    # Each worker imports the frameworks and warms their caches anew, so two runs go side by side
    # before any is shared out.
    at_once = min(options.jobs, 2)
    if (workers := options.jobs // at_once) > 1:
        further = [f"--numprocesses={workers}", "--dist=worksteal", *further]
    runs = {
        name: runner.Run([*arguments, *further], *others)
        for name, (arguments, *others) in SUITES[options.suite].items()
    }
    sys.exit(runner.run_all(runs, at_once))
