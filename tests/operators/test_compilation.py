"""The kernels compile for GPU targets, with the expected instructions and register usage."""

import dataclasses

import pytest
import torch

import evidence_transport as et
from evidence_transport.compat import nerfacc
from evidence_transport.diagnostics.inputs import SIZES
from evidence_transport.diagnostics.registry import OPERATORS
from tests.support.comparison import run_forward_backward
from tests.support.variants import VARIANTS, make_variant

pytest.importorskip("triton")
from tests.support.compiler import TARGETS, compile_only, read_machine_code

pytestmark = pytest.mark.compilation
parametrize_operators = pytest.mark.parametrize("spec", OPERATORS.values(), ids=OPERATORS)
parametrize_targets = pytest.mark.parametrize("target", TARGETS)
SCATTER_OPERATORS = {"splat", "sample_grid", "transport_evidence", "render", "cost_volume"}
MAX_REGISTERS = {"render_rays": 168}  # per thread; 128 for any other operator
GATHER_OPERATORS = SCATTER_OPERATORS | {"profile_scores", "appearance_evidence", "center_evidence"}


@parametrize_operators
@parametrize_targets
def test_operator_compiles(spec, target):
    with compile_only(target) as compiled:
        run_forward_backward(spec, spec.make_inputs(SIZES["small"]), "triton")
    assert compiled and all(kernel.kernel for kernel in compiled)


@parametrize_operators
@parametrize_targets
def test_operator_compiles_deterministic_bf16(spec, target, deterministic):
    with compile_only(target) as compiled:
        run_forward_backward(spec, spec.make_inputs(SIZES["small"], torch.bfloat16), "triton")
    assert compiled and all(kernel.kernel for kernel in compiled)


@pytest.mark.parametrize("key", VARIANTS)
@parametrize_targets
def test_variant_compiles(key, target):
    with compile_only(target) as compiled:
        run_forward_backward(*make_variant(key), "triton")
    assert compiled and all(kernel.kernel for kernel in compiled)


@parametrize_targets
def test_alpha_compositing_and_ray_batches_compile(target):
    samples, indices = torch.rand(6, requires_grad=True), torch.tensor([0, 0, 0, 2, 2, 2])
    volume = torch.rand(1, 3, 2, 2, 2, requires_grad=True)
    state = et.SceneState(et.Grid([[[0, 0, 0], [1, 1, 1]]], (2, 2, 2)), volume[:, :1], volume, volume[:, :1])
    with compile_only(target) as compiled, et.use_backend("triton"):
        results = [
            *nerfacc.render_weight_from_alpha(samples),
            *nerfacc.render_weight_from_alpha(samples, ray_indices=indices),
            et.render_rays(state, torch.rand(1, 3), torch.rand(1, 3), samples=1, outputs=["depth"]).depth,
        ]
        sum(result.sum() for result in results).backward()
    assert len(compiled) == 7 and all(kernel.kernel for kernel in compiled)


@pytest.mark.machine_code
def test_sampler_branches_compile_without_spills():
    x, packed_info, ones = torch.rand(2, 3), torch.tensor([[0, 3], [3, 3]]), torch.ones(2).long()
    grids, crossings = torch.ones(1, 1, 1, 1).bool(), (x[:, :2], packed_info, ones[:, None].bool())
    with compile_only("sm_90") as compiled, et.use_backend("triton"):
        et.ops.importance_sampling(x.flatten(), x.flatten(), ones, jitter=x[:, 0], packed_info=packed_info)
        et.ops.traverse_grids(x, x, grids, x.view(1, 6), step=0, far=x[:, 0], crossings=crossings)
    assert [read_machine_code(kernel).spilled_bytes for kernel in compiled] == [0] * 3


@pytest.mark.parametrize("channels", [12, 27, 32, 48, 128])
@pytest.mark.machine_code
def test_render_rays_many_channels_without_spills(channels):
    spec = OPERATORS["render_rays"]
    spec = dataclasses.replace(spec, gradients=spec.gradients if channels == 27 else spec.timed_gradients)
    with compile_only("sm_90") as compiled:
        run_forward_backward(spec, spec.make_inputs(SIZES["tiny"], channels=channels), "triton")
    forward, backward = map(read_machine_code, compiled)
    assert forward.spilled_bytes == backward.spilled_bytes == 0
    assert backward.registers <= MAX_REGISTERS["render_rays"]
    assert not [i for i in forward.instructions + backward.instructions if i.startswith("MEMBAR")]
    if channels % 4 == 0:
        assert sum(i.startswith("LDG.E.128") for i in forward.instructions) >= 8
        assert sum("F32x4" in i for i in backward.instructions) == 8


@pytest.mark.parametrize("name", [name for name in OPERATORS if name != "apply_mlp"])  # covered by test_mlp.py
@pytest.mark.machine_code
def test_sm_90_registers_and_instructions(name):
    spec = dataclasses.replace(OPERATORS[name], gradients=OPERATORS[name].timed_gradients or OPERATORS[name].gradients)
    with compile_only("sm_90") as compiled:
        run_forward_backward(spec, spec.make_inputs(SIZES["small"]), "triton")
    codes = {f"{index} {kernel.name}": read_machine_code(kernel) for index, kernel in enumerate(compiled)}
    instructions = [instruction for code in codes.values() for instruction in code.instructions]
    assert not [name for name, code in codes.items() if code.spilled_bytes]
    assert not [i for i in instructions if i.startswith("MEMBAR")]
    assert {key: code.registers for key, code in codes.items() if code.registers > MAX_REGISTERS.get(name, 128)} == {}
    if name in ("render_rays", "encode_hash_grid"):  # one logit and two features are too few for F32x4 atomics
        return
    if spec.name in GATHER_OPERATORS:
        assert sum(i.startswith("LDG.E.128") for i in instructions) >= 4
    atomics = [i for i in instructions if i.startswith(("REDG", "ATOMG"))]
    assert all("F32x4" in i for i in atomics)
    assert bool(atomics) == (spec.name in SCATTER_OPERATORS)
