"""Profile statistics for the context views of selected windows."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from os import PathLike
from typing import Any

import torch

from ..data.view_validation import ValidationOptions
from ..data.windows.scenes import ENDLESS_SOURCE, SKIPPABLE_ERRORS, SceneSources, ViewList
from ..data.windows.selection import select_windows
from ..evaluation import ProfileStatistics, Telemetry, profile_telemetry
from ..files import write_json
from ..jobs import Job
from ..ops import use_backend
from ..ops.validation import DEFAULT_OFFSETS
from ..training import Config, preset
from .tables import Table

RESULT_FILE = "telemetry.json"
STATISTIC_TITLES = {
    "profiles": "Eligible profiles",
    "counted": "Fraction of all profiles",
    "contributing": "Fraction with nonzero mass",
    "center_rate": "Centre win rate",
    "chance": "Chance",
    "off_center": "Fraction of mass off centre",
    "entropy": "Normalised entropy",
}


def telemetry(
    sources: SceneSources,
    out: str | PathLike[str] | None = None,
    *,
    config: Config | str = "full",
    context: ViewList = None,
    windows: int | None = None,
    window_list: str | PathLike[str] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Compute the profile statistics of each window, and their mean. No depth or checkpoint is required.

    Args:
        sources, context, windows, window_list: select and validate the windows, as for `train`.
        out: the output directory for telemetry.json. If None, nothing is written.
        config: a `Config` or the name of a preset, which sets the image size and the grid.
        **options: as for `Job`.

    Returns:
        The content of telemetry.json.

    Raises:
        ValueError: if no window is usable, or `sources` includes "room:endless".

    Examples:
        >>> len(telemetry("room:0", config="tiny")["all"]["winners"])
        5
    """
    job, settings = Job(**options), preset(config)
    checks = ValidationOptions(job.check_cameras, depth=False)
    selection = select_windows(sources, context, [], windows, window_list, job.capture_options, checks)
    if selection.endless:
        raise ValueError(f"{ENDLESS_SOURCE} is for training only; pass a range, such as room:0-7")
    output = use_backend(job.backend) if out is None else job.open_output(out, "telemetry", [RESULT_FILE])
    with output as directory:
        results, skipped = [], list(selection.skipped)
        for index, spec in enumerate(selection.windows):
            job.progress(f"Reading the profiles of {spec.scene.name}", index, len(selection.windows))
            try:
                validated = selection.get_validated_window(index)
                skipped += [view for view in validated.skipped if view not in skipped]
                window = validated.load(settings.image_size).to(job.device)
                grid, views = settings.window_grid(window), window.context
            except SKIPPABLE_ERRORS as error:
                skipped.append(str(error))
                continue
            results.append((window.name, profile_telemetry(views.images, views.cameras, grid, masks=views.masks)))
        if not results:
            raise ValueError(skipped[-1])
        mean = Telemetry(*map(_average_statistics, zip(*(result for _, result in results), strict=True)))
        window_entries = [{"name": name, **_serialize_groups(result)} for name, result in results]
        summary = {
            "config": asdict(settings),
            **_serialize_groups(mean),
            "windows": window_entries,
            "left_out": skipped,
        }
        if directory is not None:
            write_json(directory / RESULT_FILE, summary)
    return summary


def make_telemetry_table(summary: Mapping[str, Any]) -> Table:
    groups = summary["all"], summary["confident"]
    rows = [[title, *(group[name] for group in groups)] for name, title in STATISTIC_TITLES.items()]
    rows += [
        [f"Wins at offset {offset:+.0f}", *(group["winners"][index] for group in groups)]
        for index, offset in enumerate(DEFAULT_OFFSETS)
    ]
    return Table(["", "All", "Top decile of confidence"], rows)


def _serialize_groups(result: Telemetry) -> dict[str, Any]:
    return {name: group._asdict() for name, group in result._asdict().items()}


def _average_statistics(groups: Sequence[ProfileStatistics]) -> ProfileStatistics:
    table = torch.tensor([[*group[1:-1], *group.winners] for group in groups], dtype=torch.float64, device="cpu")
    means, count = table.nanmean(0).tolist(), len(DEFAULT_OFFSETS)
    return ProfileStatistics._make([sum(group.profiles for group in groups), *means[:-count], tuple(means[-count:])])
