import pytest
import torch

from evidence_transport import color


def _randomize_weights(model):
    """Return `model` in FP64, with weights large enough for its colour to vary."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.4)
    return model.double()


MODELS = {
    "harmonics": lambda: color.HarmonicDecoder(3),
    "sigmoid": lambda: color.ColorDecoder(4, hidden=8),
    "exp": lambda: color.ColorDecoder(4, hidden=8, output="exp"),
    "albedo": lambda: color.AlbedoShadingDecoder(4, hidden=8),
}


@pytest.fixture(params=MODELS)
def initial_model(request, seed_rng):
    """Each model type with its initial weights."""
    return MODELS[request.param]()


@pytest.fixture
def model(initial_model):
    """Each model type with random weights, in FP64."""
    return _randomize_weights(initial_model)


@pytest.fixture(params=["sigmoid", "exp", "albedo"])
def nonlinear_model(request, seed_rng):
    """Like `model`, for the types that are not affine in their codes."""
    return _randomize_weights(MODELS[request.param]())
