"""Loading and caching of training examples.

The order depends only on the seed and the sample index, so a resumed or distributed run uses the same windows in the
same steps.
"""

import itertools
import logging
import signal
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..data.windows.scenes import (
    FIRST_ENDLESS_SEED,
    SKIPPABLE_ERRORS,
    Window,
    WindowSpec,
    make_room_scene,
    select_scene_window,
)
from ..data.windows.selection import WindowSelection, warn_skipped
from ..models import EvidenceModel
from .config import Config
from .step import Example, make_example

CACHE_BYTES = 2**31  # for evidence and labels; windows beyond this limit are recomputed on every use
MAX_ATTEMPTS = 50  # consecutive unusable windows before an error is raised

logger = logging.getLogger(__name__)


class WindowDataset(Dataset):
    """Loads windows by key: an index into `selection.windows` or, beyond its length, a room seed."""

    def __init__(self, selection: WindowSelection, size: tuple[int, int]) -> None:
        self.selection, self.size = selection, size
        self.validated_windows: dict[int, WindowSpec] = {}

    def load_window(self, key: int) -> Window:
        if key >= len(self.selection.windows):
            return select_scene_window(make_room_scene(key)).load(self.size)
        if key not in self.validated_windows:
            self.validated_windows[key] = self.selection.get_validated_window(key)
            warn_skipped(view for view in self.validated_windows[key].skipped if view not in self.selection.skipped)
        return self.validated_windows[key].load(self.size)

    def __getitem__(self, request: tuple[int, bool]) -> tuple[int, Window | Exception | None]:
        """Return errors instead of raising them, because `DataLoader` adds a traceback to their messages."""
        key, needs_load = request
        try:
            return key, self.load_window(key) if needs_load else None
        except (ValueError, OSError) as error:
            return key, error


class ExampleCache:
    """Prepares and caches examples. `first_example` is the first usable window, on which a run is scored."""

    def __init__(self, selection: WindowSelection, model: EvidenceModel, config: Config, device: torch.device) -> None:
        self.selection, self.model, self.config, self.device = selection, model, config, device
        self.dataset = WindowDataset(selection, config.image_size)
        self.cached_examples: dict[int, Example] = {}
        self.errors_by_key: dict[int, ValueError] = {}
        self.capacity = 1
        self.first_key = 0 if selection.windows else FIRST_ENDLESS_SEED
        self.first_example = self._get_example(self.first_key)
        self.capacity = CACHE_BYTES // _count_bytes(self.first_example)

    def iterate_examples(self, sample_indices: Iterable[int], workers: int = 0) -> Iterator[Example]:
        """Yield the example of each of `sample_indices`, prefetched by `workers` processes."""
        loader = DataLoader(
            self.dataset,
            batch_size=None,
            sampler=self._iterate_requests(sample_indices),
            num_workers=workers,
            collate_fn=tuple,
            worker_init_fn=_interrupt_worker_on_sigterm,
            generator=torch.Generator(),
        )
        for key, window in loader:
            if isinstance(window, Exception) and not isinstance(window, SKIPPABLE_ERRORS):
                raise window
            yield self._get_example(key, window)

    def load_first_window(self) -> Window:
        """Reload the views of `first_example`."""
        return self.dataset.load_window(
            next(key for key in itertools.count(self.first_key) if key not in self.errors_by_key)
        )

    def get_key(self, sample_index: int) -> int:
        """Return the dataset key of a sample. Windows are shuffled per epoch and alternate with endless rooms."""
        window_count, seed = len(self.selection.windows), self.config.seed
        if self.selection.endless and (window_count == 0 or sample_index % 2):
            return FIRST_ENDLESS_SEED + int(np.random.default_rng([seed, sample_index]).integers(2**48))
        epoch, index = divmod(sample_index // 2 if self.selection.endless else sample_index, window_count)
        return int(_get_permutation(window_count, seed, epoch)[index])

    def _iterate_requests(self, sample_indices: Iterable[int]) -> Iterator[tuple[int, bool]]:
        for key in map(self.get_key, sample_indices):
            yield key, key not in self.cached_examples and key not in self.errors_by_key

    def _get_example(self, key: int, window: Window | Exception | None = None) -> Example:
        """Return the example for `key`, or for the next usable key if that window is unusable."""
        window_count = len(self.selection.windows)
        keys = (
            [(key + n) % window_count for n in range(window_count)[:MAX_ATTEMPTS]]
            if key < window_count
            else range(key, key + MAX_ATTEMPTS)
        )
        for candidate in keys:
            if candidate in self.cached_examples:
                return self.cached_examples[candidate]
            if candidate in self.errors_by_key:
                continue
            try:
                return self._prepare_example(candidate, window if candidate == key else None)
            except SKIPPABLE_ERRORS as error:
                self.errors_by_key[candidate] = error.with_traceback(None)
                if len(keys) > 1:
                    logger.warning("skipped %s", error)
        raise self.errors_by_key[key]

    def _prepare_example(self, key: int, window: Window | Exception | None) -> Example:
        if isinstance(window, Exception):
            raise window
        example = make_example((window or self.dataset.load_window(key)).to(self.device), self.model, self.config)
        if key < len(self.selection.windows) and len(self.cached_examples) < self.capacity:
            self.cached_examples[key] = example
        return example


def _interrupt_worker_on_sigterm(worker_id: int) -> None:
    """Raise KeyboardInterrupt on SIGTERM.

    A scheduler signals every process of a job, and a killed worker would abort the main process during a checkpoint.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@lru_cache(maxsize=2)
def _get_permutation(window_count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(window_count)


def _count_bytes(value: Any) -> int:
    if isinstance(value, tuple):
        return sum(map(_count_bytes, value))
    return value.nbytes if isinstance(value, Tensor) else 0
