import pytest
import torch

import evidence_transport as et
from evidence_transport.data.room import procedural_room
from tests.sweep.scenes import IMAGE_SIZE


@pytest.fixture(scope="session")
def room():
    return procedural_room(3, 18, IMAGE_SIZE)


@pytest.fixture(scope="session")
def context(room):
    return room.select(range(4))


@pytest.fixture(scope="session")
def targets(room):
    return room.select([4, 5])


@pytest.fixture(scope="session")
def grid():
    return et.Grid(torch.tensor([[[-4.0, -3, 0.5], [4, 3, 8.5]]]), (32, 24, 32))


@pytest.fixture(scope="session")
def evidence(context, grid):
    return et.sweep_evidence(context.images, context.cameras, grid)


@pytest.fixture(scope="session")
def state(context):
    return et.reconstruct(context.images, context.cameras)
