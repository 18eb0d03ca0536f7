"""The scene, rasteriser, trainer, metrics and report used by compare_color.py."""
