"""Procedural rooms: synthetic captures with exact depth and normals."""

import colorsys
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from ..geometry import Cameras
from ..geometry.validation import check_positive_sizes
from ..ops.validation import check_count
from .capture import Capture
from .validation import check_pixel_count, check_view_count

# Analytic ray casting of boxes, upright cylinders and spheres in a room. Vectors are [3,N], and y points down.


# A solid is the part of the cube [-1,1]^3 where the squares of the coordinates marked 1 sum to at most 1.
BOX, CYLINDER, BALL = (0.0, 0.0, 0.0), (1.0, 0.0, 1.0), (1.0, 1.0, 1.0)
WALL_COUNT = 6  # surfaces 2 * axis and 2 * axis + 1 are the low and high walls; the solids follow


class Solids(NamedTuple):
    """The solids of a room, with one column per solid in each field."""

    center: Tensor  # [3,P]
    half_size: Tensor  # [3,P], along the solid's local axes
    heading: Tensor  # [2,P], cosine and sine of the rotation about y
    curved_axes: Tensor  # [3,P], BOX, CYLINDER or BALL

    def select(self, index: Tensor) -> "Solids":
        return Solids(*(gather_columns(field, index) for field in self))


class Hits(NamedTuple):
    distance: Tensor  # [N]
    surface: Tensor  # [N]
    normal: Tensor  # [3,N]


def gather_columns(matrix: Tensor, index: Tensor) -> Tensor:
    """Return `matrix[:, index]`, several times faster than indexing."""
    return matrix.gather(1, index.expand(len(matrix), -1))


def normalize_columns(vectors: Tensor) -> Tensor:
    return vectors * vectors.square().sum(0).rsqrt()


def rotate_about_y(vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Express `vectors` [3,N] in axes that are rotated about y."""
    x, y, z = vectors
    return torch.stack([cos * x - sin * z, y, sin * x + cos * z])


def cast_rays(bounds: Tensor, solids: Solids, origin: Tensor, directions: Tensor) -> Hits:
    """Find the first hit of each ray from `origin` [3,1] along unit `directions` [3,N], inside `bounds` [3,2]."""
    forward = ~directions.signbit()
    wall_distances = (torch.where(forward, bounds[:, 1:], bounds[:, :1]) - origin) / directions
    distance = wall_distances.amin(0)
    axis = torch.where(wall_distances[0] == distance, 0, 2 - (wall_distances[1] == distance).long())
    surface = 2 * axis + forward.gather(0, axis[None])[0]
    normal = -directions.sign() * (axis == torch.arange(3)[:, None])

    solid, ray, entry = intersect_solids(solids, origin, directions)
    distance.scatter_reduce_(0, ray, entry, "amin")
    first = entry == distance[ray]
    surface.scatter_reduce_(0, ray[first], solid[first] + WALL_COUNT, "amax")
    ray = (surface >= WALL_COUNT).nonzero()[:, 0]
    points = origin + gather_columns(directions, ray) * distance[ray]
    normal[:, ray] = _compute_normals(solids.select(surface[ray] - WALL_COUNT), points)
    return Hits(distance, surface, normal)


def intersect_solids(solids: Solids, origin: Tensor, directions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the solid index, ray index and entry distance (inf for a miss) of each bounding sphere hit."""
    offset = solids.center - origin
    clearance = offset.square().sum(0) - solids.half_size.square().sum(0)
    tangent = clearance.sqrt().nan_to_num(-torch.inf)  # the origin may be inside the bounding sphere
    solid, ray = (offset.mT @ directions > 0.99 * tangent[:, None]).nonzero().unbind(1)
    candidates = solids.select(solid)
    start = gather_columns(rotate_about_y(-offset, *solids.heading) / solids.half_size, solid)
    step = rotate_about_y(gather_columns(directions, ray), *candidates.heading) / candidates.half_size
    step.masked_fill_(step == 0, 1e-12)  # parallel to two faces

    midpoint, half_length = -start / step, 1 / step.abs()
    t_near, t_far = (midpoint - half_length).amax(0), (midpoint + half_length).amin(0)
    start, step = start * candidates.curved_axes, step * candidates.curved_axes
    squared_step = step.square().sum(0).clamp(min=1e-20)
    midpoint = -(start * step).sum(0) / squared_step
    half_length = ((1 - (start + midpoint * step).square().sum(0)) / squared_step).sqrt()
    t_near, t_far = torch.maximum(t_near, midpoint - half_length), torch.minimum(t_far, midpoint + half_length)
    return solid, ray, torch.where((t_near > 0) & (t_near < t_far), t_near, torch.inf)


def _compute_normals(solids: Solids, points: Tensor) -> Tensor:
    cos, sin = solids.heading
    local = rotate_about_y(points - solids.center, cos, sin) / solids.half_size
    curved = local * solids.curved_axes
    flat = local.abs() * (1 - solids.curved_axes)
    face = flat.amax(0)
    gradient = torch.where(curved.square().sum(0) > face.square(), curved, local * (flat == face))
    return normalize_columns(rotate_about_y(gradient / solids.half_size, cos, -sin))


# Random room generation. Lengths are in metres; y points down and the floor is y = 0.


Triple = tuple[float, float, float]
NOISE_SIZE = 32


class Material(NamedTuple):
    """A surface colour that varies between `dark` and `light`, per tile and with finer noise."""

    dark: Triple
    light: Triple
    tile: Triple  # edge lengths along the surface's local axes


class Room(NamedTuple):
    """The geometry and materials of a room. Surfaces are numbered walls first; the first solid may be glossy."""

    bounds: Tensor  # [3,2]
    solids: Solids
    finishes: Tensor  # [11,S], the fields of each surface's `Material`, then its heading
    noise: Tensor  # [1,1,n,n,n], in [-1,1]
    lamp: Tensor  # [3,1]


def generate_room(rng: np.random.Generator) -> Room:
    """Generate a room that is empty around the cameras, which are near z = 0 and look along +z."""
    half_width, height, depth = rng.uniform((2.2, 2.7, 5.2), (2.9, 3.1, 6.6))
    builder = _RoomBuilder(rng)
    builder.add_furniture(half_width, depth)
    builder.add_wall_frames(half_width, depth)
    solids = Solids(*(_stack_columns(field) for field in zip(*builder.solids, strict=True)))
    plaster = builder.make_paint((0.1, 0.3), (0.9, 0.9, 0.9))
    bricks = builder.make_paint((0.25, 0.5), (0.42, 0.2, 0.42))
    sides = [(plaster, bricks)[i] for i in rng.permutation([0, 0, 1])]
    walls = [
        *sides[:2],
        builder.make_paint((0.0, 0.1), (0.6, 0.6, 0.6)),
        builder.make_wood((0.22, 1, 1.1)),
        plaster,
        sides[2],
    ]
    headings = torch.cat([_stack_columns([(1.0, 0.0)] * len(walls)), solids.heading], 1)
    materials = torch.cat([_stack_columns([sum(material, ()) for material in walls + builder.materials]), headings])
    noise = torch.from_numpy(rng.uniform(-1, 1, (1, 1, *[NOISE_SIZE] * 3))).float()
    lamp = (rng.uniform(-1.5, 1.5), 0.4 - height, rng.uniform(0.8, 2.2))
    return Room(
        _stack_columns([(-half_width, -height, -1.5), (half_width, 0, depth)]),
        solids,
        materials,
        noise,
        _stack_columns([lamp]),
    )


def _stack_columns(rows: object) -> Tensor:
    return torch.tensor(rows, dtype=torch.float32).T.contiguous()


class _RoomBuilder:
    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.solids: list[tuple[Triple, Triple, tuple[float, float], Triple]] = []
        self.materials: list[Material] = []
        self.placement = (0.0, 0.0, 0.0)  # x, z and heading of the current furniture item

    def make_paint(self, saturation: tuple[float, float], tile: Triple, contrast: float = 0.45) -> Material:
        hue, shift, hsv_saturation = self.rng.uniform((0, -0.2, saturation[0]), (1, 0.2, saturation[1]))
        dark = colorsys.hsv_to_rgb(hue, hsv_saturation, 1 - contrast)
        return Material(dark, colorsys.hsv_to_rgb((hue + shift * contrast) % 1, 0.7 * hsv_saturation, 1), tile)

    def make_fabric(self, tile: Triple) -> Material:
        return self.make_paint((0.55, 0.9), tile, contrast=0.7)

    def make_wood(self, tile: Triple) -> Material:
        hue, value = self.rng.uniform((0.05, 0.7), (0.1, 0.95))
        return Material(colorsys.hsv_to_rgb(hue, 0.7, 0.45 * value), colorsys.hsv_to_rgb(hue + 0.02, 0.4, value), tile)

    def add_solid(self, curved_axes: Triple, offset: Triple, size: Triple, material: Material) -> None:
        """Add a solid to the current item, at `offset` (right, height of the base, back) from its placement."""
        x, z, angle = self.placement
        cos, sin = math.cos(angle), math.sin(angle)
        center = (
            x + cos * offset[0] + sin * offset[2],
            -offset[1] - size[1] / 2,
            z - sin * offset[0] + cos * offset[2],
        )
        self.solids.append((center, (size[0] / 2, size[1] / 2, size[2] / 2), (cos, sin), curved_axes))
        self.materials.append(material)

    def add_furniture(self, half_width: float, depth: float) -> None:
        """Add low items in front and tall items behind, so that all are visible."""
        rng = self.rng
        low = [self.add_ball, self.add_table, self.add_crates]
        tall = [self.add_sofa, self.add_bookcase, self.add_column]
        rows = [(low, 0.55 * depth, 0.52 * half_width, 0.7), (tall, depth - 0.85, 0.66 * half_width, 0.25)]
        for builders, z, spacing, max_rotation in rows:
            for build, slot in zip(builders, rng.permutation([-1, 0, 1]), strict=True):
                dx, dz, angle = rng.uniform(-1, 1, 3) * (0.1, 0.25, max_rotation)
                self.placement = (slot * spacing + dx, z + dz, angle)
                build()

    def add_wall_frames(self, half_width: float, depth: float) -> None:
        left, right, back = self.rng.uniform((0.6, 0.6, -0.5), (0.8, 0.8, 0.5))
        walls = [(-half_width, left * depth, -math.pi / 2), (half_width, right * depth, math.pi / 2)]
        for self.placement in [*walls, (back * half_width, depth, 0.0)]:
            width, height, base, tile = self.rng.uniform((0.8, 0.6, 1.1, 0.12), (1.5, 0.9, 1.4, 0.3))
            self.add_solid(BOX, (0, base, 0), (width, height, 0.08), self.make_wood((1, 1, 1)))
            self.add_solid(
                BOX, (0, base + 0.06, 0), (width - 0.12, height - 0.12, 0.1), self.make_fabric((tile, tile, 1))
            )

    def add_ball(self) -> None:
        size = self.rng.uniform(0.8, 1.05)
        self.add_solid(BALL, (0, 0, 0), (size, size, size), self.make_fabric((0.3, 0.16, 0.3)))

    def add_table(self) -> None:
        width, height, vase = self.rng.uniform((0.8, 0.5, 0.25), (1.1, 0.75, 0.45))
        material = self.make_wood((0.15, 1, 1))
        self.add_solid((BOX, CYLINDER)[self.rng.integers(2)], (0, height, 0), (width, 0.1, 0.8 * width), material)
        self.add_solid(CYLINDER, (0, 0, 0), (0.3, height, 0.3), material)
        self.add_solid(CYLINDER, (0.15, height + 0.1, 0), (0.22, vase, 0.22), self.make_fabric((1, 0.08, 1)))

    def add_crates(self) -> None:
        lower, upper = self.rng.uniform((0.55, 0.3), (0.75, 0.45))
        self.add_solid(BOX, (0, 0, 0), (lower, lower, lower), self.make_fabric((0.2, 0.2, 0.2)))
        self.add_solid(BOX, (0.08, lower, 0), (upper, upper, upper), self.make_fabric((0.5, 0.1, 0.5)))

    def add_sofa(self) -> None:
        width, material = self.rng.uniform(1.0, 1.2), self.make_fabric((0.17, 0.6, 0.6))
        self.add_solid(BOX, (0, 0, 0), (width, 0.45, 0.8), material)
        self.add_solid(BOX, (0, 0.45, 0.28), (width, 0.55, 0.24), material)
        for side in (-1, 1):
            self.add_solid(BOX, (side * (width / 2 + 0.08), 0, 0), (0.16, 0.68, 0.84), material)

    def add_bookcase(self) -> None:
        width, shelves = self.rng.uniform(0.9, 1.2), int(self.rng.integers(3, 6))
        self.add_solid(BOX, (0, 0, 0.2), (width, 0.4 * shelves + 0.1, 0.36), self.make_wood((1, 0.4, 1)))
        for shelf in range(shelves):
            self.add_solid(BOX, (0, 0.4 * shelf + 0.1, 0.1), (width - 0.14, 0.3, 0.24), self.make_fabric((0.09, 9, 9)))

    def add_column(self) -> None:
        height, width = self.rng.uniform((1.0, 0.4), (1.5, 0.55))
        self.add_solid(CYLINDER, (0, 0, 0), (width, height, width), self.make_paint((0.05, 0.3), (0.14, 0.5, 0.14)))
        self.add_solid(BALL, (0, height, 0), (width, width, width), self.make_fabric((0.15, 0.15, 0.15)))


# Texturing, lighting and anti-aliasing.


NOISE_OCTAVES = ((0.31, 0.22), (0.11, 0.24), (0.043, 0.2))  # size in metres, strength
TILE_STRENGTH = 0.3
SUBPIXEL_OFFSETS = ((-3, -1), (-1, 3), (1, -3), (3, 1))  # a rotated grid, in eighths of a pixel
RAYS_PER_BATCH = 2**15


class ShadingOptions(NamedTuple):
    glossy: bool
    albedo: bool


def render_room_view(
    room: Room, options: ShadingOptions, origin: Tensor, unprojection: Tensor, size: tuple[int, int]
) -> tuple[Tensor, Tensor, Tensor]:
    """Render colour [3,h,w], distance [1,h,w] and normal [3,h,w]. `unprojection` maps (u, v, 1) to a ray direction.

    Distance and normal are those of the pixel's centre. Textures are filtered to the pixel's footprint, and pixels
    on a geometric or shadow edge are supersampled.
    """

    def trace_pixels(pixels: Tensor) -> list[Tensor]:
        directions = normalize_columns(unprojection[:, :2] @ pixels + unprojection[:, 2:])
        pixel_angle = unprojection[:, 0].norm()
        parts = [_trace_rays(room, options, origin, part, pixel_angle) for part in directions.split(RAYS_PER_BATCH, 1)]
        return [torch.cat(field, -1) for field in zip(*parts, strict=True)]

    v, u = torch.meshgrid(torch.arange(size[0]), torch.arange(size[1]), indexing="ij")
    pixels = torch.stack([u, v]).flatten(1).float()
    color, distance, normal, label = trace_pixels(pixels)
    edge = _find_edges(label.view(size), normal.view(3, *size)).flatten().nonzero()[:, 0]
    subpixels = gather_columns(pixels, edge)[:, None] + torch.tensor(SUBPIXEL_OFFSETS).T[..., None] / 8
    subpixel_colors = trace_pixels(subpixels.flatten(1))[0].view(3, len(SUBPIXEL_OFFSETS), len(edge))
    color[:, edge] = (gather_columns(color, edge) + subpixel_colors.sum(1)) / (len(SUBPIXEL_OFFSETS) + 1)
    return color.view(3, *size), distance.view(1, *size), normal.view(3, *size)


def _find_edges(label: Tensor, normal: Tensor) -> Tensor:
    edge = torch.zeros_like(label, dtype=torch.bool)
    for axis in (-1, -2):
        change = (label.diff(dim=axis) != 0) | (normal.diff(dim=axis).square().sum(0) > 0.5)
        for start in (0, 1):
            edge.narrow(axis, start, change.shape[axis]).logical_or_(change)
    return edge


def _trace_rays(
    room: Room, options: ShadingOptions, origin: Tensor, directions: Tensor, pixel_angle: Tensor
) -> tuple[Tensor, ...]:
    """Return colour, distance, normal, and a label that changes at every possible colour discontinuity."""
    hits = cast_rays(room.bounds, room.solids, origin, directions)
    points = origin + directions * hits.distance
    cosine = -(hits.normal * directions).sum(0)
    color = _compute_albedo(room, hits, points, pixel_angle * hits.distance * cosine.clamp(min=0.05).rsqrt())
    if options.albedo:
        return color, hits.distance, hits.normal, hits.surface
    offset = points - room.lamp
    light_distance = offset.square().sum(0).sqrt()
    light_direction = offset / light_distance
    _, ray, entry = intersect_solids(room.solids, room.lamp, light_direction)
    lit = light_distance.scatter_reduce(0, ray, entry, "amin") > light_distance - 0.01
    direct = (-(hits.normal * light_direction).sum(0)).clamp(min=0) * lit
    color = color * (0.62 - 0.06 * hits.normal[1] + 0.5 * direct / (1 + 0.015 * light_distance.square()))
    if options.glossy:
        color = torch.where(
            hits.surface == WALL_COUNT,
            _apply_gloss(color, directions + 2 * cosine * hits.normal, light_direction),
            color,
        )
    return color.clamp(0, 1), hits.distance, hits.normal, 2 * hits.surface + lit


def _apply_gloss(color: Tensor, reflected: Tensor, light_direction: Tensor) -> Tensor:
    """Add a specular highlight of the lamp and the reflection of a smoothly coloured environment."""
    highlight = (-(reflected * light_direction).sum(0)).clamp(min=0) ** 12
    return 0.55 * color + 0.22 * (1 - reflected) + 0.7 * highlight


def _compute_albedo(room: Room, hits: Hits, points: Tensor, footprint: Tensor) -> Tensor:
    dark, light, tile, heading = gather_columns(room.finishes, hits.surface).split(3)
    # One coordinate is constant on a flat face. Fix it, or a face on a tile boundary would vary with the footprint.
    is_tangent = rotate_about_y(hits.normal, *heading).abs() < 1 - 1e-6
    local = rotate_about_y(points, *heading) + hits.surface * 0.618
    tile_position = torch.where(is_tangent, local / tile, hits.surface)
    mix = 0.5 + TILE_STRENGTH * _sample_noise(room.noise, tile_position, footprint / tile)
    for size, strength in NOISE_OCTAVES:
        mix += strength * (1.5 - footprint / size).clamp(0, 1) * _sample_noise(room.noise, local / size + 1 / size)
    return torch.lerp(dark, light, mix.clamp(0, 1))


def _sample_noise(noise: Tensor, position: Tensor, blur: Tensor | None = None) -> Tensor:
    """Sample piecewise constant `noise` at `position`, box-filtered over a cube of edge `blur` (at most 1)."""
    if blur is not None:
        cell = position.floor()
        position = cell + (0.5 + (position - cell - 0.5) / blur.clamp(max=1)).clamp(0, 1)
    coordinates = (position * (2 / (NOISE_SIZE - 1)) - 1).T[None, None, None]
    return grid_sample(noise, coordinates, padding_mode="reflection", align_corners=True).flatten()


# Captures of a random room.


# Metres right, down and forward of the first camera: four context views, then two targets between them.
CAMERA_OFFSETS = (
    (0, 0, 0),
    (-0.6, -0.1, 0.1),
    (0.6, 0.12, -0.1),
    (0.15, -0.4, -0.15),
    (-0.3, -0.1, 0.2),
    (0.3, -0.12, 0.2),
)
EXTRA_VIEW_RANGE = (0.7, 0.35, 0.25)  # the maximum offset of any further view
JITTER = (0.06, 0.04, 0.05)


def procedural_room(
    seed: int = 0, views: int = 6, size: tuple[int, int] = (128, 160), glossy: bool = False, *, albedo: bool = False
) -> Capture:
    """Generate a capture of a furnished, textured room by ray casting on the CPU.

    The world frame is the first camera's, in metres, and every visible surface lies between (-6, -4, 0.05) and
    (6, 4, 12.05). Views 0 to 3 are intended as context, and 4 and 5 as targets.

    Args:
        seed: determines the room and each view's pose, independently of the other arguments.
        views: the number of views V.
        size: (h, w) in pixels. The field of view spans the longer side.
        glossy: make the large ball specular, so that its colour depends on the view. All other surfaces are diffuse.
        albedo: return the surface albedo as the images, without lighting, shadows or gloss.

    Returns:
        A `Capture` with images [1,V,3,h,w], and depth [1,V,1,h,w] and normals [1,V,3,h,w] at every pixel.

    Raises:
        ValueError: if `seed` is negative, or `views` or `size` is out of range.

    Examples:
        >>> procedural_room(seed=1, views=2, size=(24, 32)).images.shape
        torch.Size([1, 2, 3, 24, 32])
    """
    height, width = check_positive_sizes("size", size, "hw")
    check_view_count(check_count("views", views, 1))
    check_pixel_count(views, (height, width))
    rng = np.random.default_rng(check_count("seed", seed, 0))
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        room = generate_room(rng)
        focal = max(size) / 2 / math.tan(math.radians(rng.uniform(60, 68)) / 2)
        intrinsics = torch.tensor([[focal, 0, (width - 1) / 2], [0, focal, (height - 1) / 2], [0, 0, 1]]).float()
        poses = _generate_poses(rng, views)
        renderings = [
            render_room_view(
                room, ShadingOptions(glossy, albedo), pose[:3, 3:], pose[:3, :3] @ intrinsics.inverse(), (height, width)
            )
            for pose in poses
        ]
        images, depth, normals = (torch.stack(maps)[None] for maps in zip(*renderings, strict=True))
        normals = torch.einsum("ji,bvjhw->bvihw", poses[0, :3, :3], normals).contiguous()
        cameras = Cameras(intrinsics.repeat(1, views, 1, 1), poses[None], size).relative_to(0)
    return Capture(images, cameras, tuple(f"view_{view:04d}" for view in range(views)), depth, normals)


def _generate_poses(rng: np.random.Generator, views: int) -> Tensor:
    """Generate poses [V,4,4] that all look at approximately one point among the furniture."""
    first_center = rng.uniform((-0.45, -1.55, -0.1), (0.45, -1.3, 0.1))
    look_at = rng.uniform((-0.4, -0.9, 4.0), (0.4, -0.65, 4.6))
    poses = np.tile(np.eye(4), (views, 1, 1))
    for view, pose in enumerate(poses):
        offset, max_jitter = (
            (CAMERA_OFFSETS[view], JITTER) if view < len(CAMERA_OFFSETS) else (CAMERA_OFFSETS[0], EXTRA_VIEW_RANGE)
        )
        center = first_center + offset + rng.uniform(-1, 1, 3) * max_jitter
        forward = look_at + rng.uniform(-0.1, 0.1, 3) - center
        right = np.cross((rng.uniform(-0.03, 0.03), 1, 0), forward)
        axes = np.stack([right, np.cross(forward, right), forward], 1)
        pose[:3, :3], pose[:3, 3] = axes / np.linalg.norm(axes, axis=0), center
    return torch.from_numpy(poses).float()
