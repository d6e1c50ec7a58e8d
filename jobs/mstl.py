#!/usr/bin/env python
"""The multi-stage transfer study."""

from mammo_ray.cli.jobs import preset_job

if __name__ == "__main__":
    preset_job("mstl")
