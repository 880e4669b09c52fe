"""Where a run's time and GPU-hours went: as JSON, as text, and as a page."""
