"""Saved models: load, score, explain, export."""
