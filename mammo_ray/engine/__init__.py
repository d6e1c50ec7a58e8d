"""All that imports Ray: start-up, data pipelines, the Train worker and the Tune scheduler."""

from mammo_ray.engine import session as session  # Sets the switches that Ray reads on import.
