"""HTML reports and the images in them. This needs the `cli` extra."""
