#!/usr/bin/env python
"""Batch prediction: MODEL SOURCE --out SCORES."""

from mammo_ray.cli.jobs import job

if __name__ == "__main__":
    job("predict")
