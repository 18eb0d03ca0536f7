"""The 3D state and its renderer."""

from .rendering import Rendering, RenderingWithDistortion, render, render_rays
from .sparse import SparseVolume
from .state import Branches, SceneState

__all__ = ["Branches", "Rendering", "RenderingWithDistortion", "SceneState", "SparseVolume", "render", "render_rays"]
