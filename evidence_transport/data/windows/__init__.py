"""Scenes, their windows of context and target views, and the selection of training and held-out windows."""
