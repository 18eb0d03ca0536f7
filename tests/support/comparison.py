import torch

from evidence_transport.diagnostics.accuracy import compute_gradients


def assert_accurate(errors):
    """Assert that `errors` is non-empty and that every entry is within its tolerance."""
    assert errors
    assert [error for error in errors if not error.passed] == []


def run_forward_backward(spec, inputs, backend, call=None):
    """Return the outputs of the operator `spec`, then its gradients for fixed, non-uniform output gradients."""
    inputs = spec.make_leaves(inputs)
    outputs = (call or spec)(inputs, backend)
    weights = [torch.arange(output.numel(), device=output.device).view(output.shape).sin() for output in outputs]
    return [
        *(output.detach() for output in outputs),
        *(compute_gradients(spec, inputs, outputs, weights) if spec.gradients else ()),
    ]
