"""The small language that the kernels are written in, and its compiler."""
