import keras

# These start a process for each backend themselves, so one run of them is enough.
collect_ignore = [] if keras.backend.backend() == "jax" else ["test_processes.py"]
