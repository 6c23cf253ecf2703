import pytest
import torch


@pytest.fixture
def own_compiler():
    """Nothing has been compiled before the test, and nothing stays compiled after it."""
    torch.compiler.reset()
    yield
    torch.compiler.reset()
