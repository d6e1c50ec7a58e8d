#!/usr/bin/env python
"""The multi-stage transfer study."""

from mammo_ray.cli.jobs import job

if __name__ == "__main__":
    job("run", "mstl")
