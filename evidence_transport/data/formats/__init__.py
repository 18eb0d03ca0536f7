"""One reader for each capture format."""
