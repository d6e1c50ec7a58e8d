#!/usr/bin/env python
"""The ResNet-50 and CBAM study."""

from mammo_ray.cli.jobs import preset_job

if __name__ == "__main__":
    preset_job("cbam")
