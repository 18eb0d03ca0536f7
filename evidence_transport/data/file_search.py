"""Search for the image, mask and depth files of a capture."""

import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from .frames import ImageSize
from .image_io import ARRAY_SUFFIXES, UNSUPPORTED_SUFFIXES, read_image_size
from .validation import NoImagesError, format_name_list

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".ppm", ".pgm")  # by preference
SUFFIX_PATTERN = re.compile(
    "({})+$".format("|".join(map(re.escape, IMAGE_SUFFIXES + ARRAY_SUFFIXES + UNSUPPORTED_SUFFIXES)))
)

IMAGE_DIRECTORY_PATTERN = re.compile(
    r"((resized|original|blended|undistorted|raw)_)*(images|image$|imgs?|rgbs?|colou?r|input|photos|frames)"
    r"(_undistorted|_raw)?(_(?P<factor>\d+)|_\d+x\d+)?",
    re.IGNORECASE,
)
CONVENTIONAL_DIRECTORIES = (
    "images",
    "input",
    "rgb",
    "color",
    "resized_images",
    "resized_undistorted_images",
    "blended_images",
)
RAW_DIRECTORY_PATTERN = re.compile(r"input|(resized|original|raw)_images|images_raw")
NON_COLOR_PATTERN = re.compile(
    r"mask|depth|disp|normal|seg|semantic|instance|label|alpha|matte|flow|conf|render|output|result|pred|thumb|vis|"
    r"albedo|edge|stereo",
    re.IGNORECASE,
)
SPLIT_OR_CAMERA_PATTERN = re.compile(
    r"(^|[\W_])(train|val|test|eval|left|right|cam(era)?_?\d+|image_\d+)($|[\W_\d])", re.IGNORECASE
)
WORKSPACE_PATTERN = re.compile("dense|undist", re.IGNORECASE)  # undistorter output, which contains copies of the images
MAX_UNDISTORTION_RATIO = 1.15  # undistortion changes an image's size by a smaller ratio, and resizing by a larger

MASK_DIRECTORY_PATTERN = re.compile(r"masks?(_\d+)?", re.IGNORECASE)
DEPTH_DIRECTORY_PATTERN = re.compile(r"depths?(_\d+)?", re.IGNORECASE)
MASK_NAME_TEMPLATES = ("{name}.mask.png", "{stem}.mask.png", "{stem}_mask.png", "mask_{stem}.png")

logger = logging.getLogger(__name__)


# Directory listing and file name matching


class _DirectoryContents(NamedTuple):
    files: dict[str, list[str]]  # keyed by `_get_stem`
    subdirectories: list[str]


class DirectoryCache:
    """Directory listings, each scanned once."""

    def __init__(self) -> None:
        self._contents: dict[str, _DirectoryContents] = {}

    def list_subdirectories(self, directory: Path) -> list[Path]:
        return [directory / name for name in self._scan_directory(str(directory)).subdirectories]

    def list_images(self, directory: Path) -> list[str]:
        """Return the names of the image files in `directory`, sorted lexicographically."""
        files = (file for files in self._scan_directory(str(directory)).files.values() for file in files)
        return sorted(file for file in files if _get_suffix(file) in IMAGE_SUFFIXES and not file.startswith("."))

    def find_same_stem(self, path: str | Path) -> list[str]:
        """Return the file names in the directory of `path` that differ from it at most in case and extension."""
        directory, file = os.path.split(path)
        return self._scan_directory(directory).files.get(_get_stem(file), [])

    def match_files(
        self, directory: Path, paths: Mapping[str, str], reserved: Collection[Path] = (), allow_converted: bool = True
    ) -> dict[str, Path]:
        """Map each name in `paths` to a distinct file under `directory` that is not in `reserved`.

        Prefer the exact path, then an equivalent name or one with an added extension, then, if `allow_converted`, a
        copy in another format. Copies are not used if any exact match has another image with its stem, such as a mask.
        """
        exact: dict[str, Path] = {}
        variants: dict[str, Path] = {}
        converted: dict[str, Path] = {}
        has_same_stem_images = False
        for name, relative in paths.items():
            path = directory / relative
            if not (files := self.find_same_stem(path)):
                continue
            images = sorted(set(files) - {path.name}, key=_get_suffix_rank) if files != [path.name] else []
            images = [file for file in images if _get_suffix(file) in IMAGE_SUFFIXES]
            lacks_suffix = not SUFFIX_PATTERN.search(path.name.lower())
            if path.name in files and not (
                allow_converted and images and _get_suffix(path.name) in UNSUPPORTED_SUFFIXES
            ):
                exact[name], has_same_stem_images = path, has_same_stem_images or bool(images)
            elif equivalent := [
                file for file in files if _normalize_name(file) == _normalize_name(path.name) and file != path.name
            ]:
                variants[name] = path.with_name(equivalent[0])
            elif lacks_suffix and (
                candidates := images or [file for file in files if _get_suffix(file) in UNSUPPORTED_SUFFIXES]
            ):
                variants[name] = path.with_name(candidates[0])
            elif allow_converted and images:
                converted[name] = path.with_name(images[0])
        matches = {name: path for name, path in exact.items() if path not in reserved}
        if fallbacks := variants | ({} if has_same_stem_images else converted):
            used = {*reserved, *matches.values()}
            for name, path in fallbacks.items():
                if path not in used:
                    matches[name] = path
                    used.add(path)
        return matches

    def _scan_directory(self, directory: str) -> _DirectoryContents:
        if directory not in self._contents:
            contents = self._contents[directory] = _DirectoryContents(defaultdict(list), [])
            with suppress(OSError, ValueError), os.scandir(directory or ".") as entries:
                for entry in sorted(entries, key=lambda entry: entry.name):
                    with suppress(OSError):
                        if entry.is_file():
                            contents.files[_get_stem(entry.name)].append(entry.name)
                        elif entry.is_dir() and not entry.name.startswith((".", "__")):
                            contents.subdirectories.append(entry.name)
        return self._contents[directory]


def list_path_suffixes(names: Iterable[str]) -> list[dict[str, str]]:
    """Map `names` to successively shorter path suffixes, omitting the lengths at which suffixes collide."""
    parts = {name: [part for part in name.split("/") if part.strip(".") and part[1:] != ":"] for name in names}
    depth = max(map(len, parts.values()), default=0)
    suffix_maps = ({name: "/".join(path[-length:]) for name, path in parts.items()} for length in range(depth, 0, -1))
    return [suffix_map for suffix_map in suffix_maps if len(set(suffix_map.values())) == len(suffix_map)]


def _normalize_name(file: str) -> str:
    """Normalize case (Windows, macOS), decomposed accents (macOS) and spaces (colmap2nerf writes underscores)."""
    return unicodedata.normalize("NFC", file).lower().replace(" ", "_")


def _get_stem(file: str) -> str:
    return SUFFIX_PATTERN.sub("", _normalize_name(file))


def _get_suffix(file: str) -> str:
    return file[file.rfind(".") :].lower()


def _get_suffix_rank(file: str) -> tuple[int, str]:
    return (*IMAGE_SUFFIXES, _get_suffix(file)).index(_get_suffix(file)), file


# Image search, for captures whose image paths are absent or incorrect. One directory is selected for all images. The
# search excludes images known not to match the cameras: masks, depth, another split or camera, and images with a
# different distortion state.


class ImageMatches(NamedTuple):
    directory: Path
    files: dict[str, Path]  # keyed by listed name


@dataclass
class ImageSearch:
    """The search directories and constraints for the images of `source`."""

    source: Path
    project: Path  # any subdirectory may contain the images
    bases: Sequence[Path]  # searched, nearest first, with their conventionally named subdirectories
    explicit_directory: Path | None = None  # if set, the only directory searched
    get_calibrated_size: Callable[[str], ImageSize | None] = lambda name: None
    distorted: bool = False  # whether the cameras have distortion
    undistorted: bool = False  # whether the cameras are the output of an undistorter
    is_excluded: Callable[[Path], bool] = lambda directory: False
    requires_calibrated_size: Callable[[Path], bool] = lambda directory: False
    directories: DirectoryCache = field(default_factory=DirectoryCache)
    rejection_reason: str = ""  # why a directory with matching file names was rejected

    def resolve_paths(self, names: Sequence[str], reserved: Collection[Path] = ()) -> dict[str, Path]:
        """Resolve `names` relative to `project`. Search elsewhere only for listed directories that have no match."""
        if self.explicit_directory is not None:
            return matches.files if (matches := self.find_images(names, reserved)) else {}
        files = self.directories.match_files(self.project, {name: name for name in names}, reserved)
        if files and self.distorted and self._has_calibrated_size(next(iter(files.values())).parent, files) is None:
            files = {}
        _warn_renamed_copies(self.source, files)
        matched_parents = {name.rpartition("/")[0] for name in files}
        unresolved = [name for name in names if name.rpartition("/")[0] not in matched_parents]
        matches = self.find_images(unresolved, {*reserved, *files.values()}) if unresolved else None
        return files | (matches.files if matches else {})

    def find_images(self, names: Sequence[str], reserved: Collection[Path] = ()) -> ImageMatches | None:
        """Select the directory that contains the images `names`, or return None.

        A directory is eligible if it matches over half as many names as the best one. Select the first eligible
        directory whose images have the calibrated size, or else the first eligible one.
        """
        candidates: list[tuple[ImageMatches, bool]] = []
        for directory, paths, is_fallback in self._iterate_candidates(names):
            if files := self.directories.match_files(directory, paths, reserved, allow_converted=not is_fallback):
                size_matches = self.explicit_directory is not None or self._has_calibrated_size(directory, files)
                if size_matches is not None:
                    candidates.append((ImageMatches(directory, files), size_matches))
                if size_matches and 2 * len(files) > len(names):
                    break
        max_count = max((len(matches.files) for matches, _ in candidates), default=0)
        eligible = [candidate for candidate in candidates if 2 * len(candidate[0].files) > max_count]
        if not eligible:
            return None
        matches = max(eligible, key=lambda candidate: candidate[1])[0]
        name, file = next(iter(matches.files.items()))
        is_conventional = (
            matches.directory.name in CONVENTIONAL_DIRECTORIES and matches.directory.parent in self.bases
        ) or matches.directory == self.project
        if self.explicit_directory is None and not (
            is_conventional and name.count("/") < len(file.relative_to(matches.directory).parts)
        ):
            logger.warning("%s: reading the images from %s", self.source, matches.directory)
        _warn_renamed_copies(self.source, matches.files)
        return matches

    def make_error(self, names: Sequence[str]) -> NoImagesError:
        location = (
            f"in {self.explicit_directory}"
            if self.explicit_directory
            else "at its listed path or in a nearby directory"
        )
        hint = (
            ""
            if self.explicit_directory
            else f"{self.rejection_reason}; pass their directory as image_folder (--image-folder)"
        )
        return NoImagesError(
            f"{self.source}: none of the {len(names)} images exists {location}, such as {min(names)}{hint}"
        )

    def _iterate_candidates(self, names: Sequence[str]) -> Iterator[tuple[Path, dict[str, str], bool]]:
        """Yield (directory, relative paths, is_fallback); a fallback directory matches by file names only."""
        suffix_maps = list_path_suffixes(names)
        if self.explicit_directory is not None:
            yield from ((self.explicit_directory, paths, False) for paths in suffix_maps)
            return
        if suffix_maps and all(name.startswith("/") for name in names):
            yield Path("/"), suffix_maps[0], False
        qualified_names = {name for name in names if SPLIT_OR_CAMERA_PATTERN.search("".join(name.split("/")[-2:-1]))}
        suffix_maps = [
            {name: path for name, path in suffix_map.items() if "/" in path or name not in qualified_names}
            for suffix_map in suffix_maps
        ]
        for base in self.bases:
            for directory in filter(
                self._is_allowed,
                [*sorted(find_image_directories(self.directories, base), key=self._has_mismatched_name), base],
            ):
                yield from ((directory, paths, False) for paths in suffix_maps)
        subdirectories = self._list_plausible_subdirectories(self.project)
        subdirectories += [
            child
            for parent in subdirectories
            if not WORKSPACE_PATTERN.match(parent.name)
            for child in self._list_plausible_subdirectories(parent)
        ]
        subdirectories = [
            entry
            for entry in subdirectories
            if entry.parent != self.project or not IMAGE_DIRECTORY_PATTERN.fullmatch(entry.name)
        ]
        matching = [
            entry
            for entry in subdirectories
            if suffix_maps and self.directories.match_files(entry, suffix_maps[0], allow_converted=False)
        ]
        relative_paths = [str(directory.relative_to(self.project)) for directory in matching]
        if len(matching) == 1 and not SPLIT_OR_CAMERA_PATTERN.search(relative_paths[0]):
            yield matching[0], suffix_maps[0], True
        elif matching:
            self.rejection_reason = f"; matching file names are in {' and '.join(relative_paths[:3])}"

    def _list_plausible_subdirectories(self, parent: Path) -> list[Path]:
        """Return the allowed subdirectories of `parent` whose names do not match `NON_COLOR_PATTERN`."""
        return [
            entry
            for entry in self.directories.list_subdirectories(parent)
            if not NON_COLOR_PATTERN.search(entry.name) and self._is_allowed(entry)
        ]

    def _is_allowed(self, directory: Path) -> bool:
        if self.distorted and directory != self.project and "undist" in directory.name.lower():
            return False
        has_raw_images = self.undistorted and RAW_DIRECTORY_PATTERN.fullmatch(directory.name)
        return not has_raw_images and not self.is_excluded(directory)

    def _has_mismatched_name(self, directory: Path) -> bool:
        """Return whether the name of `directory` differs from the convention for the cameras' distortion state."""
        return directory.name != "input" if self.distorted else ("undist" in directory.name.lower()) != self.undistorted

    def _has_calibrated_size(self, directory: Path, files: dict[str, Path]) -> bool | None:
        """Return whether the images have a multiple of the calibrated size; None if they cannot match the cameras."""
        name, file = next(iter(files.items()))
        if (calibrated := self.get_calibrated_size(name)) is None:
            return True
        try:
            size, factor = read_image_size(file), _parse_downscale_factor(directory.name)
        except (ValueError, OSError):  # loading reports it
            return False
        multiple = round(max(size) / max(calibrated))
        size_matches = all(
            abs(a - multiple * b) < multiple for a, b in zip(sorted(size), sorted(calibrated), strict=True)
        )
        expected_size = round(calibrated[0] / factor), round(calibrated[1] / factor)
        distortion_differs = (self.distorted or self.undistorted) and _is_undistortion_resize(
            size, expected_size, rounding=min(factor, 2)
        )
        if not size_matches and (distortion_differs or self.requires_calibrated_size(directory)):
            self.rejection_reason = (
                f"; the images in {directory.name} are {size[1]}x{size[0]}, not {expected_size[1]}x{expected_size[0]}, "
                f"as if they were {'already' if self.distorted else 'not'} undistorted"
            )
            return None
        return size_matches


def _is_undistortion_resize(size: ImageSize, other: ImageSize, rounding: int = 1) -> bool:
    """Return whether the sizes differ by more than `rounding` pixels but less than `MAX_UNDISTORTION_RATIO`."""
    sides = list(zip(sorted(size), sorted(other), strict=True))
    return any(abs(a - b) > rounding for a, b in sides) and all(
        1 / MAX_UNDISTORTION_RATIO < a / b < MAX_UNDISTORTION_RATIO for a, b in sides
    )


def find_image_directories(directories: DirectoryCache, base: Path) -> list[Path]:
    """Return the conventionally named image directories in `base`: full resolution first, then images/ first."""
    candidates = (
        directory
        for directory in directories.list_subdirectories(base)
        if IMAGE_DIRECTORY_PATTERN.fullmatch(directory.name)
    )
    return sorted(
        candidates,
        key=lambda entry: (
            _parse_downscale_factor(entry.name),
            entry.name != "images",
            entry.name not in CONVENTIONAL_DIRECTORIES,
        ),
    )


def get_downscale_factor(name: str, file: Path) -> float:
    """Return the downscale factor of `file` relative to the listed `name`, from directory names such as images_4."""
    listed = PurePosixPath(name).parts[-3:-1]
    actual = file.parts[-3:-1]
    if listed[-1:] == actual[-1:] and (len(listed) < 2 or listed == actual):
        return 1.0
    return max(map(_parse_downscale_factor, actual), default=1) / max(map(_parse_downscale_factor, listed), default=1)


def warn_unlisted_images(source: Path, directories: DirectoryCache, used: Collection[Path]) -> None:
    """Log the images that are in the same directories as `used` but have no camera."""
    files = (
        directory / file
        for directory in sorted({path.parent for path in used})
        for file in directories.list_images(directory)
    )
    stems = {(path.parent, path.stem) for path in used}
    if unlisted := [path.name for path in files if (path.parent, path.stem) not in stems and "mask" not in path.name]:
        logger.warning(
            "%s: %d images have no camera and are skipped: %s", source, len(unlisted), format_name_list(unlisted)
        )


def _parse_downscale_factor(directory: str) -> int:
    match = IMAGE_DIRECTORY_PATTERN.fullmatch(directory)
    return max(int(match["factor"] or 1), 1) if match else 1


def _warn_renamed_copies(source: Path, files: dict[str, Path]) -> None:
    for name, file in files.items():
        listed = name.rpartition("/")[2].lower()
        if not file.name.lower().startswith(listed):
            logger.warning("%s: reading copies under other names, such as %s for %s", source, file.name, name)
            return


# Mask and depth search


def find_unlisted_masks(
    source: Path, directories: DirectoryCache, images: ImageMatches, project: Path
) -> dict[str, Path]:
    """Find masks for a format that lists none: in a mask directory, or next to the images by `MASK_NAME_TEMPLATES`."""
    bases = dict.fromkeys(
        [images.directory, *([] if images.directory == project else [images.directory.parent]), project]
    )
    mask_directories = [
        directory
        for base in bases
        for directory in directories.list_subdirectories(base)
        if "mask" in directory.name.lower()
    ]
    for directory in [
        *_select_companion_directories(mask_directories, MASK_DIRECTORY_PATTERN, images.directory),
        images.directory,
    ]:
        templates = MASK_NAME_TEMPLATES if directory == images.directory else ("{name}", *MASK_NAME_TEMPLATES)
        if masks := _find_masks(directory, directories, images, templates):
            name = next(iter(masks))
            with suppress(ValueError, OSError):
                if _is_undistortion_resize(read_image_size(masks[name]), read_image_size(images.files[name])):
                    logger.warning(
                        "%s: the masks are skipped: their size implies a different distortion state", directory
                    )
                    return {}
            return masks
    if mask_directories:
        logger.warning(
            "%s: the masks in %s are skipped: the directory or file names do not match the images",
            source,
            format_name_list(mask_directories),
        )
    return {}


def find_moved_files(
    names: Collection[str],
    directory_pattern: re.Pattern[str],
    directories: DirectoryCache,
    project: Path,
    images: Collection[Path],
) -> dict[str, Path]:
    """Resolve the mask or depth paths `names` relative to `project`, or else relative to the relocated `images`."""
    files = directories.match_files(project, {name: name for name in names}, allow_converted=False)
    if files or not images:
        return files
    reserved, image_directory, suffix_maps = set(images), next(iter(images)).parent, list_path_suffixes(names)
    parents = {"".join(name.split("/")[-2:-1]) for name in names}
    interchangeable = all(not parent or directory_pattern.fullmatch(parent) for parent in parents)
    for base in dict.fromkeys([project, project if image_directory == project else image_directory.parent]):
        candidates = [
            (base, suffix_map) for suffix_map in suffix_maps if all("/" in path for path in suffix_map.values())
        ]
        if interchangeable:
            candidates += [
                (directory, suffix_map)
                for directory in _select_companion_directories(
                    directories.list_subdirectories(base), directory_pattern, image_directory
                )
                for suffix_map in suffix_maps
            ]
        for directory, paths in candidates:
            if files := directories.match_files(
                directory, paths, reserved, allow_converted=directory_pattern is MASK_DIRECTORY_PATTERN
            ):
                return files
    return {}


def _select_companion_directories(
    candidates: Sequence[Path], directory_pattern: re.Pattern[str], image_directory: Path
) -> list[Path]:
    """Return `candidates` named after `image_directory` as in ScanNet++, then those matching `directory_pattern`."""
    stem = image_directory.name.removesuffix("_images")
    scannetpp_names = (f"{stem}_masks", f"{stem}_anon_masks") if directory_pattern is MASK_DIRECTORY_PATTERN else ()
    return [entry for entry in candidates if entry.name in scannetpp_names] + [
        entry for entry in candidates if directory_pattern.fullmatch(entry.name)
    ]


def _find_masks(
    directory: Path, directories: DirectoryCache, images: ImageMatches, templates: Sequence[str]
) -> dict[str, Path]:
    masks: dict[str, Path] = {}
    if directory == images.directory and not any(
        "mask" in file.lower() for file in directories.list_images(next(iter(images.files.values())).parent)
    ):
        return masks
    for name, image in images.files.items():
        parent, listed_name = (directory / image.relative_to(images.directory)).parent, name.rpartition("/")[2]
        for template in templates:
            if files := directories.find_same_stem(parent / template.format(name=listed_name, stem=image.stem)):
                masks[name] = parent / min(
                    files, key=lambda file: (file != f"{listed_name}.png", not file.endswith(".png"))
                )
                break
    return masks
