"""Camera poses for photos and videos that have none: image preparation and structure from motion."""
