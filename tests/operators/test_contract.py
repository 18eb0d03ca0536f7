"""The contract that every operator in `OPERATORS` satisfies."""

import dataclasses
import re
from itertools import compress
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from evidence_transport import reference
from evidence_transport.diagnostics.accuracy import compute_gradients, measure_errors
from evidence_transport.diagnostics.inputs import SIZES, ProblemSize
from evidence_transport.diagnostics.registry import OPERATORS, convert_inputs
from tests.support.comparison import assert_accurate, run_forward_backward
from tests.support.launch_counter import count_launches
from tests.support.variants import VARIANTS, make_variant

TINY = SIZES["tiny"]
MINIMAL = ProblemSize(views=3, image=(10, 13), grid=(5, 2, 3), samples=3, channels=2, rays=3, points=7)
AUTOCAST_OPERATORS = {"encode_hash_grid", "apply_mlp"}  # their own test files check the dtype under autocast
parametrize_operators = pytest.mark.parametrize("spec", OPERATORS.values(), ids=OPERATORS)
DIFFERENTIABLE = {name: spec for name, spec in OPERATORS.items() if spec.gradients}
parametrize_differentiable = pytest.mark.parametrize("spec", DIFFERENTIABLE.values(), ids=DIFFERENTIABLE)
TRACEABLE = {name: spec for name, spec in OPERATORS.items() if not spec.has_dynamic_output_shape}
parametrize_traceable = pytest.mark.parametrize("spec", TRACEABLE.values(), ids=TRACEABLE)


def assert_all_close(actual, expected):
    """Assert equality up to the summation order of a GPU's atomic additions."""
    for a, b in zip(actual, expected, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=1e-5 * b.float().abs().max().item())


@parametrize_operators
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.smoke
def test_matches_fp64_reference(spec, dtype, backend, device):
    inputs = spec.make_inputs(TINY, dtype, device)
    assert_accurate(measure_errors(spec, inputs, backend))
    assert all(output.any() for output in spec(inputs, "reference")), (
        "the reference is all zeros, so the comparison is vacuous"
    )


@pytest.mark.parametrize("key", VARIANTS)
def test_variant_matches_fp64_reference(key, backend, device):
    spec, inputs = make_variant(key, device)
    assert_accurate(measure_errors(spec, inputs, backend))
    assert all(output.any() for output in spec(inputs, "reference")), (
        "the reference is all zeros, so the comparison is vacuous"
    )


@parametrize_operators
def test_gpu_block_sizes_in_interpreter(spec, kernels, device):
    from tests.support.interpreter import use_gpu_block_sizes

    size = MINIMAL._replace(grid=(5, 2, 4), rays=67, points=301)
    with use_gpu_block_sizes():
        assert_accurate(measure_errors(spec, spec.make_inputs(size, device=device), kernels))


@parametrize_operators
def test_chunked_matches_unchunked(spec, request):
    inputs = spec.make_inputs(TINY)
    fp64_inputs = convert_inputs(inputs, torch.float64)
    unchunked = run_forward_backward(spec, fp64_inputs, "reference")
    request.getfixturevalue("small_chunks")
    for actual, expected in zip(run_forward_backward(spec, fp64_inputs, "reference"), unchunked, strict=True):
        # Only the order of a sum differs. It has under 2^13 terms, each of which rounds by at most 2^-53.
        torch.testing.assert_close(actual, expected, rtol=0, atol=2**-40 * max(expected.double().abs().max().item(), 1))
    assert_accurate(measure_errors(spec, inputs, "reference"))


@pytest.mark.parametrize("name", [*OPERATORS, *VARIANTS])
def test_reference_backend_matches_plain_reference(name, monkeypatch):
    spec, inputs = (
        make_variant(name, "cpu") if name in VARIANTS else (OPERATORS[name], OPERATORS[name].make_inputs(TINY))
    )
    inputs = convert_inputs(inputs, torch.float64)
    actual = run_forward_backward(spec, inputs, "reference")
    monkeypatch.setattr("evidence_transport.ops.backend.reference_backend", reference)
    torch.testing.assert_close(actual, run_forward_backward(spec, inputs, "reference"), rtol=1e-9, atol=1e-9)


def test_references_import_no_chunking_or_fast_paths():
    paths = list(Path(reference.__file__).parent.glob("[!_]*.py"))
    assert len(paths) == len(reference.__all__)
    for path in paths:
        source = path.read_text()
        assert not re.findall(r"^from \.|chunking|fast_paths|register_hook|is_cpu|is_cuda", source, re.MULTILINE), path


@parametrize_differentiable
def test_reference_passes_gradcheck(spec):
    inputs = spec.make_leaves(convert_inputs(spec.make_inputs(MINIMAL), torch.float64))
    names, is_differentiable = (
        spec.get_differentiable_names(inputs),
        [output.requires_grad for output in spec(inputs, "auto")],
    )

    def run_operator(*leaves):
        return list(compress(spec(inputs | dict(zip(names, leaves, strict=True)), "auto"), is_differentiable))

    leaves = [inputs[name] for name in names]
    assert torch.autograd.gradcheck(run_operator, leaves, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(run_operator, leaves, fast_mode=True)


@parametrize_differentiable
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_reference_supports_batched_gradients(spec, request):
    inputs = spec.make_inputs(MINIMAL)
    name = spec.get_differentiable_names(inputs)[-1]

    def compute_losses(leaf):
        output = spec(inputs | {name: leaf}, "auto")[0]
        return torch.stack([output.square().sum(), output.sin().sum()])

    batch = torch.stack([inputs[name], inputs[name] / 2])
    expected = torch.autograd.functional.jacobian(compute_losses, batch[1])
    assert expected.any()
    assert_all_close([torch.autograd.functional.jacobian(compute_losses, batch[1], vectorize=True)], [expected])
    request.getfixturevalue("small_chunks")
    assert_all_close([torch.vmap(torch.func.jacrev(compute_losses))(batch)[1]], [expected])


@parametrize_operators
def test_invariant_to_strides_autocast_and_tf32(spec, backend, device):
    def make_strided(tensor):  # transposed, sliced and misaligned
        storage = tensor.new_empty(2 * tensor.numel() + 1)[1::2].view(tensor.shape[::-1])
        return storage.permute(*reversed(range(tensor.ndim))).copy_(tensor)

    inputs = spec.make_inputs(MINIMAL, device=device)
    expected = run_forward_backward(spec, inputs, backend)
    strided = {name: make_strided(value) if torch.is_tensor(value) else value for name, value in inputs.items()}
    follows_setting = (spec.name, backend) == ("apply_mlp", "reference")  # as `nn.Linear` does
    torch.set_float32_matmul_precision("highest" if follows_setting else "medium")
    try:
        with torch.autocast(device.type, torch.bfloat16, enabled=spec.name not in AUTOCAST_OPERATORS):
            assert_all_close(run_forward_backward(spec, strided, backend), expected)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert all(torch.equal(strided[name], value) for name, value in inputs.items() if torch.is_tensor(value))


@parametrize_differentiable
def test_zero_stride_output_gradient(spec, backend, device):
    inputs = spec.make_leaves(spec.make_inputs(MINIMAL, device=device))
    outputs = spec(inputs, backend)
    expected = compute_gradients(spec, inputs, outputs, [torch.ones_like(out) for out in outputs])
    sum(out.sum() for out in spec(inputs, backend)).backward()
    assert_all_close([inputs[name].grad for name in spec.get_differentiable_names(inputs)], expected)


def compute_derivatives(spec, inputs, backend, order):
    """Differentiate a nonlinear loss of the outputs, then that loss of the gradients, `order` times in total."""
    inputs = spec.make_leaves(inputs)
    leaves = [inputs[name] for name in spec.get_differentiable_names(inputs) if inputs[name].requires_grad]
    results = spec(inputs, backend)
    for remaining in reversed(range(order)):
        loss = sum((result + 1).square().sum() for result in results if result.requires_grad)
        results = torch.autograd.grad(loss, leaves, create_graph=remaining > 0, materialize_grads=True)
    return results


def assert_derivatives_match_reference(spec, inputs, backend, order):
    actual, expected = (compute_derivatives(spec, inputs, name, order) for name in (backend, "reference"))
    assert any(gradient.any() for gradient in expected), "the reference is all zeros, so the comparison is vacuous"
    for actual_gradient, expected_gradient in zip(actual, expected, strict=True):
        assert (actual_gradient - expected_gradient).norm() <= 1e-3 * expected_gradient.norm()


@parametrize_differentiable
@pytest.mark.smoke
def test_second_derivatives_match_reference(spec, kernels, device):
    assert_derivatives_match_reference(spec, spec.make_inputs(MINIMAL, device=device), kernels, order=2)


@pytest.mark.parametrize("name", ["composite", "sample_grid", "encode_hash_grid"])
def test_third_derivatives_match_reference(name, kernels, device):
    assert_derivatives_match_reference(
        OPERATORS[name], OPERATORS[name].make_inputs(MINIMAL, device=device), kernels, order=3
    )


@parametrize_traceable
def test_compiles_to_one_graph(spec, backend, device):
    torch.compiler.reset()
    size = MINIMAL._replace(image=(4, 5)) if spec.name == "semi_global" else MINIMAL  # tracing unrolls its loops
    inputs = spec.make_inputs(size, device=device)
    # "eager" suffices for a reference without a backward pass.
    cpu_compiler = "aot_eager" if spec.gradients or backend == "triton" else "eager"
    compiled = torch.compile(
        spec.__call__, fullgraph=True, backend="inductor" if device.type == "cuda" else cpu_compiler
    )
    with device:  # torch 2.11 cannot trace `Tensor.unflatten` under a default device
        actual = run_forward_backward(spec, inputs, backend, compiled)
    assert_all_close(actual, run_forward_backward(spec, inputs, backend))


@parametrize_operators
def test_custom_ops_pass_opcheck(spec, kernels, device):
    class OperatorRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "evidence_transport":
                calls.append((function, args))
            return function(*args, **(kwargs or {}))

    calls, inputs = [], spec.make_inputs(MINIMAL._replace(views=2), device=device)
    with OperatorRecorder():
        run_forward_backward(spec, inputs, kernels)
    packed = bool({"ray_indices", "packed_info"} & set(inputs))  # packing is a separate custom op
    assert len(calls) == packed + 1 + bool(spec.gradients) + spec.has_dynamic_output_shape
    for (op, args), leaves in zip(calls, (*[False] * packed, True, False), strict=False):
        args = [a.detach().requires_grad_(a.requires_grad and leaves) if torch.is_tensor(a) else a for a in args]
        assert any(a.requires_grad for a in args if torch.is_tensor(a)) == (leaves and bool(spec.gradients))
        torch.use_deterministic_algorithms(True)  # scratch outputs are then filled identically
        try:
            torch.library.opcheck(op, args)
        finally:
            torch.use_deterministic_algorithms(False)


@parametrize_traceable
def test_runs_on_meta_device_without_host_reads(spec, backend):
    inputs = spec.make_inputs(MINIMAL)
    expected = run_forward_backward(spec, inputs, "reference")
    results = run_forward_backward(spec, convert_inputs(inputs, "meta"), backend)
    assert [(r.shape, r.dtype) for r in results] == [(e.shape, e.dtype) for e in expected]


@parametrize_operators
def test_deterministic_mode_matches_default_mode(spec, kernels, device, deterministic):
    inputs = spec.make_inputs(MINIMAL, device=device)  # this mode fills `torch.empty` with NaN
    results = run_forward_backward(spec, inputs, kernels)
    torch.use_deterministic_algorithms(False)
    assert_all_close(results, run_forward_backward(spec, inputs, kernels))


@parametrize_operators
def test_at_most_four_launches_per_pass(spec, kernels, device):
    spec = dataclasses.replace(spec, gradients=spec.timed_gradients or spec.gradients)
    inputs = spec.make_leaves(spec.make_inputs(TINY, device=device))
    with count_launches() as (launches, reads):
        outputs = spec(inputs, kernels)
        assert 1 <= len(launches) <= 4, launches
        assert len(reads) == spec.has_dynamic_output_shape
        if spec.gradients:
            launches.clear()
            compute_gradients(spec, inputs, outputs, outputs)
            assert 1 <= len(launches) <= 4, launches


@parametrize_traceable
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_graph_replay(spec, kernels, device):
    inputs = spec.make_inputs(TINY, device=device)
    with torch.cuda.stream(torch.cuda.Stream()):
        run_forward_backward(spec, inputs, kernels)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run_forward_backward(spec, inputs, kernels)
    inputs[spec.data[0]].mul_(0.5)
    graph.replay()
    assert_all_close(results, run_forward_backward(spec, inputs, kernels))


@parametrize_operators
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_non_current_gpu(spec, kernels):
    actual = run_forward_backward(spec, spec.make_inputs(TINY, device="cuda:1"), kernels)
    assert_all_close(
        [result.to("cuda:0") for result in actual],
        run_forward_backward(spec, spec.make_inputs(TINY, device="cuda:0"), kernels),
    )
