"""The machine code of the spherical harmonics kernels, compiled without a GPU."""

import pytest
import torch

from evidence_transport.color import spherical_harmonics

pytest.importorskip("triton")
from tests.support.compiler import compile_only, read_machine_code

pytestmark = pytest.mark.compilation


def compile_kernels(target, degree, dirs, coeffs, masks=None):
    with compile_only(target) as kernels:
        out = spherical_harmonics(degree, dirs, coeffs, masks, backend="triton")
        out.backward(torch.ones_like(out))
    return kernels


def test_degree_three_uses_128_bit_accesses_before_first_barrier():
    dirs, coeffs = torch.ones(999, 3, requires_grad=True), torch.ones(999, 16, 3, requires_grad=True)
    forward, backward = map(read_machine_code, compile_kernels("sm_90", 3, dirs, coeffs))
    for code in (forward, backward):
        before_first_barrier = code.instructions[: [i[:3] for i in code.instructions].index("BAR")]
        assert sum(i.startswith("LDG.E.128") for i in before_first_barrier) == 48 // 4
    assert sum(i.startswith("STG.E.128") for i in backward.instructions) == 48 // 4


@pytest.mark.parametrize(
    ("target", "degree", "count", "rows", "differentiated"),
    [
        ("sm_90", 0, 1, (1,), "both"),
        ("sm_90", 4, 25, (2, 99), "both"),
        ("sm_80", 1, 16, (2, 1), "coeffs"),
        ("gfx942", 2, 9, (99,), "dirs"),
    ],
)
def test_variants_compile_without_spills(target, degree, count, rows, differentiated):
    dirs = torch.ones(*rows, 3, requires_grad=differentiated != "coeffs")
    coeffs = torch.ones(rows[-1], count, 3, requires_grad=differentiated != "dirs").expand(*rows, count, 3)
    forward, backward = compile_kernels(target, degree, dirs, coeffs, torch.ones(rows, dtype=torch.bool))
    assert forward.kernel and backward.kernel
    if target != "gfx942":
        assert read_machine_code(forward).spilled_bytes == read_machine_code(backward).spilled_bytes == 0
