"""Chunking and seeding are thread-local and do not modify process-wide state."""

from concurrent.futures import ThreadPoolExecutor

import torch

from evidence_transport import chunking
from evidence_transport.seeding import use_seed
from evidence_transport.training.config import PRESETS


def run_in_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def test_use_sparse_chunks_is_thread_local():
    like = torch.zeros(1)
    with chunking.use_sparse_chunks():
        assert chunking.get_chunk_length(like, 1) == chunking.SPARSE_CHUNK_SIZE
        assert run_in_thread(chunking.get_chunk_length, like, 1) == chunking.CPU_CHUNK_SIZE
    assert chunking.get_chunk_length(like, 1) == chunking.CPU_CHUNK_SIZE


def test_use_seed_matches_manual_seed_without_global_generator():
    def generate_random_tensors():
        layer, ones = torch.nn.Conv3d(2, 2, 3), torch.ones(20)
        samples = torch.rand(3), torch.randn(20), torch.randint(9, (4,)), torch.randperm(5)
        return layer.weight, layer.bias, *samples, torch.rand_like(ones), torch.randn_like(ones)

    torch.manual_seed(5)
    expected = generate_random_tensors()
    torch.manual_seed(6)
    state = torch.get_rng_state()
    with use_seed(5):
        torch.testing.assert_close(generate_random_tensors(), expected, rtol=0, atol=0)
        assert torch.equal(torch.get_rng_state(), state)
        other_thread = run_in_thread(torch.rand, 3)
    torch.set_rng_state(state)
    assert torch.equal(other_thread, torch.rand(3))


def test_seeded_model_does_not_use_global_generator():
    state = torch.get_rng_state()
    first = PRESETS["tiny"].model("evidence_residual").state_dict()
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(1)
    torch.testing.assert_close(PRESETS["tiny"].model("evidence_residual").state_dict(), first, rtol=0, atol=0)
