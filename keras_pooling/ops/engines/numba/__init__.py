"""The tuned CPU engine."""


def obstacle(dtype: str) -> str | None:
    return "its kernels are not written yet"
