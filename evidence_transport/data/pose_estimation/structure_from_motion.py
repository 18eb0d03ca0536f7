"""Structure from motion with pycolmap, and the reason why an image has no pose."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import batched, combinations, count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch.nn.functional import normalize

from ...interrupts import import_pycolmap
from .inputs import MIN_IMAGES
from .photos import CameraKey, PreparedImage, ProgressCallback
from .verification import correct_poses, find_rigid_images

pycolmap = import_pycolmap()

MIN_FULL_CALIBRATION_IMAGES = 10  # a camera with this many also gets a second radial term and a principal point
DEFAULT_FOCAL_RATIO = 0.8  # focal length over the longer side without EXIF: a phone's main camera
FEATURE_IMAGE_SIDE = 1600
MAX_UPSAMPLED_SIDE = 1000  # SIFT upsamples images up to this size by two
MAX_FEATURES = 2048  # COLMAP keeps whole scale levels and two orientations, so it returns up to about twice this
PEAK_THRESHOLD = 0.002
IMAGE_BATCH_SIZE, PAIR_BATCH_SIZE = 2, 48  # per thread, between progress reports

SEQUENTIAL_OFFSETS = (1, 2, 4, 8)  # in name order
RETRIEVED_NEIGHBOR_COUNT = 8
MAX_EXHAUSTIVE_IMAGES = 20
VOCABULARY_SIZE, VOCABULARY_SAMPLE_COUNT, KMEANS_ITERATIONS = 64, 32_768, 8

MAX_ERROR_FRACTION, MIN_ERROR_PIXELS = 1 / 400, 1.5  # the inlier threshold: of the longer side, and its lower bound

MIN_FEATURES = 100  # the number of matches that COLMAP's initial pair needs
MIN_VERIFIED_MATCHES = 30  # the number that COLMAP needs to register an image
FEW_FEATURES_REASON = "too few features: the image is blurred, dark, small or textureless"
NO_OVERLAP_REASON = "too few matches with any other image: adjacent images must overlap by about two thirds"
NO_PARALLAX_REASON = "no parallax: the camera must move between images, and not only rotate"
SEPARATE_MODEL_REASON = "part of a separate group of images, which has too few matches with the largest group"
NOT_RIGID_REASON = "too few 3D points shared with the largest group to determine the relative scale"
NO_POSE_REASON = "the matches fit no pose: the overlap, the baseline or the image is too small, or the scene moved"


def estimate_poses(images: Sequence[PreparedImage], progress: ProgressCallback) -> tuple[Any, dict[str, str]]:
    """Register `images`, which are in one directory.

    Returns:
        The largest `pycolmap.Reconstruction`, whose image names are those of the files, or None if none has
        `MIN_IMAGES`; and the reason for each image that is not in it, keyed by `PreparedImage.name`.
    """
    with TemporaryDirectory() as workspace, _suppress_colmap_logging():
        database_path = Path(workspace, "database.db")
        _extract_features(database_path, images, progress)
        with pycolmap.Database.open(database_path) as database:
            image_ids = [database.read_image_with_name(image.path.name).image_id for image in images]
            pairs = select_pairs(database, image_ids)
        _match_pairs(database_path, [(images[i].path.name, images[j].path.name) for i, j in pairs], progress)
        max_error = max(MAX_ERROR_FRACTION * max(max(image.camera.size) for image in images), MIN_ERROR_PIXELS)
        models = _map_images(database_path, images, max_error, progress)
        with pycolmap.Database.open(database_path) as database:
            reasons = _diagnose_unregistered_images(database, image_ids, models)
        model = None
        if models:
            reasons |= dict.fromkeys(finalize_model(models[0], max_error), NOT_RIGID_REASON)
            model = models[0] if models[0].num_reg_images() else None
    names = dict(zip(image_ids, (image.name for image in images), strict=True))
    return model, {names[image_id]: reason for image_id, reason in reasons.items()}


@contextmanager
def _suppress_colmap_logging() -> Iterator[None]:
    level, pycolmap.logging.minloglevel = pycolmap.logging.minloglevel, int(pycolmap.logging.FATAL)
    try:
        yield
    finally:
        pycolmap.logging.minloglevel = level


def _extract_features(database_path: Path, images: Sequence[PreparedImage], progress: ProgressCallback) -> None:
    names_by_camera: dict[CameraKey, list[str]] = defaultdict(list)
    for image in images:
        names_by_camera[image.camera].append(image.path.name)
    options = pycolmap.FeatureExtractionOptions(max_image_size=FEATURE_IMAGE_SIDE, num_threads=torch.get_num_threads())
    options.sift.max_num_features, options.sift.peak_threshold = MAX_FEATURES, PEAK_THRESHOLD
    completed_count = 0
    for key, names in names_by_camera.items():
        options.sift.first_octave = -1 if max(key.size) <= MAX_UPSAMPLED_SIDE else 0
        focal_length = key.focal_length or DEFAULT_FOCAL_RATIO * max(key.size)
        model_name = "RADIAL" if len(names) >= MIN_FULL_CALIBRATION_IMAGES else "SIMPLE_RADIAL"
        camera = pycolmap.Camera.create_from_model_name(0, model_name, focal_length, key.size[1], key.size[0])
        camera.has_prior_focal_length = key.focal_length is not None
        with pycolmap.Database.open(database_path) as database:
            reader_options = pycolmap.ImageReaderOptions(existing_camera_id=database.write_camera(camera))
        for batch in batched(names, IMAGE_BATCH_SIZE * options.num_threads):
            progress("Detecting features", completed_count, len(images))
            pycolmap.extract_features(
                database_path, images[0].path.parent, batch, reader_options=reader_options, extraction_options=options
            )
            completed_count += len(batch)


def select_pairs(database: Any, image_ids: Sequence[int]) -> list[tuple[int, int]]:
    """Return the index pairs to match: neighbours in name order, and the most similar images by VLAD descriptor.

    The pair count is linear in the image count. COLMAP's own retrieval would download a vocabulary.
    """
    image_count = len(image_ids)
    if image_count <= MAX_EXHAUSTIVE_IMAGES:
        return list(combinations(range(image_count), 2))

    def read_descriptors(image_id: int) -> torch.Tensor:
        data = np.array(database.read_descriptors(image_id).data, np.float32).reshape(-1, 128)
        return normalize(torch.from_numpy(data))

    def sum_by_word(descriptors: torch.Tensor, words: torch.Tensor, residual: bool) -> torch.Tensor:
        nearest = (descriptors @ words.T).argmax(1)
        return torch.zeros_like(words).index_add_(0, nearest, descriptors - residual * words[nearest])

    pairs = {(i, i + offset) for offset in SEQUENTIAL_OFFSETS for i in range(image_count - offset)}
    rng, samples_per_image = np.random.default_rng(0), VOCABULARY_SAMPLE_COUNT // image_count

    def sample_rows(rows: torch.Tensor, row_count: int) -> torch.Tensor:
        return rows[torch.from_numpy(rng.permutation(len(rows))[:row_count])]

    samples = torch.cat([sample_rows(read_descriptors(image_id), samples_per_image) for image_id in image_ids])
    if len(samples) >= VOCABULARY_SIZE:
        words = sample_rows(samples, VOCABULARY_SIZE)
        for _ in range(KMEANS_ITERATIONS):
            words = normalize(sum_by_word(samples, words, residual=False))
        vectors = torch.stack([sum_by_word(read_descriptors(image_id), words, residual=True) for image_id in image_ids])
        vectors = normalize(vectors, dim=2).flatten(1)
        vectors = normalize(vectors - vectors.mean(0))
        neighbors = (vectors @ vectors.T).fill_diagonal_(-2).topk(RETRIEVED_NEIGHBOR_COUNT).indices
        pairs |= {(min(i, j), max(i, j)) for i, row in enumerate(neighbors.tolist()) for j in row}
    return sorted(pairs)


def _match_pairs(database_path: Path, pairs: Sequence[tuple[str, str]], progress: ProgressCallback) -> None:
    options = pycolmap.FeatureMatchingOptions(num_threads=torch.get_num_threads())
    verification = pycolmap.TwoViewGeometryOptions()
    verification.ransac.random_seed = 0
    list_path, batch_size = database_path.with_name("pairs.txt"), PAIR_BATCH_SIZE * options.num_threads
    for start in range(0, len(pairs), batch_size):
        progress("Matching image pairs", start, len(pairs))
        list_path.write_text("".join(f"{first} {second}\n" for first, second in pairs[start : start + batch_size]))
        pairing = pycolmap.ImportedPairingOptions(match_list_path=list_path)
        pycolmap.match_image_pairs(database_path, options, pairing, verification)


def _map_images(
    database_path: Path, images: Sequence[PreparedImage], max_error: float, progress: ProgressCallback
) -> list[Any]:
    """Return the reconstructions with at least `MIN_IMAGES`, largest first. `max_error` is in pixels."""
    options = pycolmap.IncrementalPipelineOptions(
        num_threads=torch.get_num_threads(),
        random_seed=0,
        min_model_size=MIN_IMAGES,
        structure_less_registration_fallback=False,  # its poses are too inaccurate for dense matching
        ba_global_frames_ratio=1.4,
        ba_global_points_ratio=1.4,
        ba_global_max_refinements=2,
        ba_global_function_tolerance=1e-5,
        ba_local_function_tolerance=1e-3,
    )
    options.mapper.init_max_error = options.mapper.filter_max_reproj_error = max_error
    options.triangulation.merge_max_reproj_error = options.triangulation.complete_max_reproj_error = max_error
    options.mapper.abs_pose_max_error = 3 * max_error
    options.triangulation.ignore_two_view_tracks = False
    counter = count(3)
    progress("Estimating poses", 0, len(images))
    models = pycolmap.incremental_mapping(
        database_path,
        images[0].path.parent,
        database_path.with_name("models"),
        options,
        next_image_callback=lambda: progress("Estimating poses", min(next(counter), len(images)), len(images)),
    )
    ranked = sorted(models.values(), key=lambda model: -model.num_reg_images())
    return [model for model in ranked if model.num_reg_images() >= MIN_IMAGES]


def finalize_model(model: Any, max_error: float) -> set[int]:
    """Reduce `model` to its largest rigid part, refine it, and correct its wrong poses. Return the removed image IDs.

    All images are removed if that part has fewer than `MIN_IMAGES`. `max_error` is the inlier threshold in pixels.
    """
    rigid_ids = find_rigid_images(model)
    removed_ids = set(model.reg_image_ids()) - (rigid_ids if len(rigid_ids) >= MIN_IMAGES else set())
    for image_id in removed_ids:
        model.deregister_frame(model.image(image_id).frame_id)
    if model.num_reg_images():
        _refine_calibration(model)
        if correct_poses(model, max_error):
            model.update_point_3d_errors()
            _refine_calibration(model)
    return removed_ids


def _refine_calibration(model: Any) -> None:
    """Run a robust bundle adjustment that frees the principal point, which is unstable during mapping."""
    config = pycolmap.BundleAdjustmentConfig()
    for image_id in model.reg_image_ids():
        config.add_image(image_id)
    config.fix_gauge(pycolmap.BundleAdjustmentGauge.TWO_CAMS_FROM_WORLD)
    for camera_id, image_count in Counter(model.images[i].camera_id for i in model.reg_image_ids()).items():
        if image_count < MIN_FULL_CALIBRATION_IMAGES:
            config.set_constant_cam_intrinsics(camera_id)
    options = pycolmap.BundleAdjustmentOptions(refine_principal_point=True, print_summary=False)
    options.ceres.loss_function_type = pycolmap.LossFunctionType.CAUCHY
    options.ceres.loss_function_scale = model.compute_mean_reprojection_error()
    options.ceres.solver_options.function_tolerance = 1e-5
    options.ceres.solver_options.num_threads = torch.get_num_threads()
    pycolmap.create_default_bundle_adjuster(options, config, model).solve()
    model.update_point_3d_errors()


def _diagnose_unregistered_images(database: Any, image_ids: Sequence[int], models: Sequence[Any]) -> dict[int, str]:
    """Return the reason for each image ID that is not registered in the first of `models`."""
    registered = [set(model.reg_image_ids()) for model in models] or [set()]
    pair_counts: Counter[int] = Counter()
    homography_counts: Counter[int] = Counter()
    for pair_id, geometry in zip(*database.read_two_view_geometries(), strict=True):
        if len(geometry.inlier_matches) >= MIN_VERIFIED_MATCHES:
            pair = pycolmap.pair_id_to_image_pair(pair_id)
            pair_counts.update(pair)
            if geometry.config == pycolmap.TwoViewGeometryConfiguration.PLANAR_OR_PANORAMIC:
                homography_counts.update(pair)

    def diagnose_image(image_id: int) -> str:
        if any(image_id in members for members in registered[1:]):
            return SEPARATE_MODEL_REASON
        if database.num_keypoints_for_image(image_id) < MIN_FEATURES:
            return FEW_FEATURES_REASON
        if not pair_counts[image_id]:
            return NO_OVERLAP_REASON
        lacks_parallax = not models and 2 * homography_counts[image_id] > pair_counts[image_id]
        return NO_PARALLAX_REASON if lacks_parallax else NO_POSE_REASON

    return {image_id: diagnose_image(image_id) for image_id in image_ids if image_id not in registered[0]}
