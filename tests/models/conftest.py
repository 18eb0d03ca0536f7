import pytest
import torch

import evidence_transport as et
from evidence_transport.data.room import procedural_room


@pytest.fixture(scope="session")
def room():
    return procedural_room(3, size=(24, 32))


@pytest.fixture
def context(room, device):
    """Return the images, cameras and grid of four context views."""
    views = room.select(slice(4)).to(device)
    return views.images, views.cameras, et.Grid(torch.tensor([[[-3.0, -2.0, 1.0], [3.0, 2.0, 7.0]]]), (7, 5, 6))
