#!/usr/bin/env python
"""Ingest: FORMAT SOURCE DATASET."""

from mammo_ray.cli.jobs import job

if __name__ == "__main__":
    job("ingest")
