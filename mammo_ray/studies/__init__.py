"""Presets, splits, the plan of fits and the run folder."""
