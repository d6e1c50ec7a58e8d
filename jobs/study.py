#!/usr/bin/env python
"""Any preset or study file, named by the first argument."""

from mammo_ray.cli.jobs import job

if __name__ == "__main__":
    job("run")
