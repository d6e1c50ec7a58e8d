"""Backbones, attention and heads."""
