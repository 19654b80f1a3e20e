import pytest

from keras_pooling import use_engine


@pytest.fixture
def uncompiled():
    """For tests of the translation alone, which need not pay for a kernel of every kind."""
    with use_engine("numpy"):
        yield
