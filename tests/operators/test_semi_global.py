"""`semi_global` against exhaustive search, with edge cases and errors."""

import itertools

import pytest
import torch

from evidence_transport.ops import semi_global

STEP = 0.2


def compute_line_messages(costs, jumps):
    """For `costs` [L,P], return the minimum cost of the other pixels given each label, by exhaustive search."""
    length, labels = costs.shape
    paths = torch.tensor(list(itertools.product(range(labels), repeat=length)))
    label_changes = paths.diff(dim=1).abs()
    penalty = torch.where(label_changes == 1, jumps[:-1].clamp(max=STEP), jumps[:-1]) * (label_changes > 0)
    energy = costs[torch.arange(length), paths].sum(1) + penalty.sum(1)
    min_energy = [[energy[paths[:, i] == label].min() for label in range(labels)] for i in range(length)]
    return torch.tensor(min_energy) - costs


def test_matches_exhaustive_search(backend):
    costs, jumps, carry = torch.rand(3, 4, 3), torch.rand(2, 3, 4), 0.4

    def aggregate_rows(volume):
        return torch.stack([compute_line_messages(volume[i], jumps[1, i]) for i in range(3)])

    def aggregate_columns(volume):
        return torch.stack([compute_line_messages(volume[:, j], jumps[0, :, j]) for j in range(4)], 1)

    expected = (
        costs
        + (
            aggregate_rows(costs + carry * aggregate_columns(costs))
            + aggregate_columns(costs + carry * aggregate_rows(costs))
            + carry * (aggregate_rows(costs) + aggregate_columns(costs))
        )
        / 2
    )
    actual = semi_global(costs[None], jumps[None], step=STEP, carry=carry, backend=backend)[0]
    torch.testing.assert_close(actual - actual[..., :1], expected - expected[..., :1], rtol=0, atol=1e-5)


@pytest.mark.parametrize("shape", [(0, 3, 3, 4), (1, 0, 3, 4), (1, 1, 1, 1), (3, 5, 1, 2), (2, 2, 6, 130)])
def test_edge_case_shapes_match_reference(backend, shape):
    costs, jumps = torch.rand(shape), torch.rand(shape[0], 2, *shape[1:3])
    expected = semi_global(costs.double(), jumps, step=STEP, backend="reference")
    torch.testing.assert_close(semi_global(costs, jumps, step=STEP, backend=backend), expected.float())


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [(2000, {"step": 1}, "1 to 1024 labels"), (2, {"step": 0}, "step"), (2, {"step": 1, "carry": 2}, "carry")],
)
def test_invalid_arguments_raise(labels, options, message):
    with pytest.raises(ValueError, match=message):
        semi_global(torch.zeros(1, 2, 2, labels), torch.zeros(1, 2, 2, 2), **options)


@pytest.mark.compilation
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (4, 120, 160, 96)])
def test_shapes_compile_without_spills(shape):
    compiler = pytest.importorskip("tests.support.compiler")
    with compiler.compile_only() as compiled:
        semi_global(torch.empty(shape), torch.empty(shape[0], 2, *shape[1:3]), step=1, backend="triton")
    assert [compiler.read_machine_code(kernel).spilled_bytes for kernel in compiled] == [0, 0, 0]
