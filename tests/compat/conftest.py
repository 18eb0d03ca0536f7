import importlib
from unittest import mock

import pytest
import torch

import evidence_transport as et


@pytest.fixture(scope="session")
def upstream_nerfacc():
    """The upstream nerfacc package. Only its PyTorch code runs in these tests."""
    module = pytest.importorskip("nerfacc")
    # `nerfacc.cameras` decorates two functions with `torch.jit.script`, which torch 2.16 lacks. They run eagerly.
    with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
        importlib.import_module("nerfacc.cameras")
    return module


@pytest.fixture
def each_backend(backend):
    """Run the test under each backend, since the compatibility functions have no `backend` parameter."""
    with et.use_backend(backend):
        yield
