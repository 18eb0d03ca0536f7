"""Fit the same Gaussians under five appearance models, and compare the results.

python examples/compare_color.py --output color-comparison
"""

import argparse
import statistics
import sys
from pathlib import Path

import torch
from color_study import metrics, report, scene
from color_study.fitting import GaussianTrainer, ModelConfig, render_gaussians

from evidence_transport import color
from evidence_transport.export.output_directory import stage_output

MODEL_FACTORIES = {
    "harmonics 0": lambda: ModelConfig(color.HarmonicDecoder(0), code_learning_rate=0.03),
    "harmonics 3": lambda: ModelConfig(color.HarmonicDecoder(3), code_learning_rate=0.01),
    "decode, then blend": lambda: ModelConfig(color.ColorDecoder(), code_learning_rate=0.03),
    "blend, then decode": lambda: ModelConfig(color.ColorDecoder(), code_learning_rate=0.03, blend_first=True),
    "albedo and shading": lambda: ModelConfig(color.AlbedoShadingDecoder(), code_learning_rate=0.01),
}


def compare_models(directory: Path, room_seed: int, size: tuple[int, int], steps: int, seed_count: int) -> str:
    """Fit each model with `seed_count` seeds, write the report to `directory`, and return its tables."""
    training, novel = scene.make_close_up_views(room_seed, size)
    mask = metrics.compute_covisibility_mask(training, novel)
    results: dict[str, list[metrics.EvaluationResult]] = {name: [] for name in MODEL_FACTORIES}
    initial_depth_errors, images = [], {}
    for seed in range(seed_count):
        torch.manual_seed(seed)
        initial_gaussians = scene.initialize_gaussians(training)
        for name, make_config in MODEL_FACTORIES.items():
            print(
                f"seed {seed + 1} of {seed_count}, {len(initial_gaussians['means']):,} Gaussians: {name}",
                file=sys.stderr,
            )
            torch.manual_seed(seed)
            trainer = GaussianTrainer(make_config(), training, initial_gaussians)
            with torch.no_grad():
                initial_image = render_gaussians(trainer.config, trainer.gaussians, novel.cameras)
            initial_depth_errors.append(metrics.compute_depth_error(initial_image, novel, mask))
            images.setdefault("before fitting", initial_image)
            trainer.train(steps)
            results[name].append(metrics.evaluate_model(trainer, novel, mask))
            images.setdefault(name, results[name][0].image)
    report.write_images(directory, images, novel, mask)
    return report.write_tables(directory, results, statistics.mean(initial_depth_errors))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, default=Path("color-comparison"), help="the output directory")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing comparison in --output")
    parser.add_argument("--room", type=int, default=0, help="the procedural room's seed")
    parser.add_argument("--quick", action="store_true", help="run a short smoke test")
    options = parser.parse_args()
    size, steps, seed_count = ((18, 24), 48, 1) if options.quick else ((48, 64), 480, 3)
    try:
        with stage_output(options.output, "color", overwrite=options.overwrite, names=report.OUTPUT_FILES) as directory:
            tables = compare_models(directory, options.room, size, steps, seed_count)
    except (ValueError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
    print(f"{tables}\n\nTables and images are in {options.output}")


if __name__ == "__main__":
    main()
