#!/usr/bin/env python
"""The ResNet-50 and CBAM study."""

from mammo_ray.cli.jobs import job

if __name__ == "__main__":
    job("run", "cbam")
