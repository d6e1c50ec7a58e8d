"""All that imports Ray: start-up, data pipelines, the Train worker and the Tune scheduler."""

from mammo_ray.engine import ray_internals as ray_internals  # Checks Ray's version.
