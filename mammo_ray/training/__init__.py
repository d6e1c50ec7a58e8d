"""Augmentation, the step and the epoch loop: batches in, no Ray."""
