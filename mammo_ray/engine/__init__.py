"""All that imports Ray: start-up, data pipelines, the Train worker and the Tune scheduler."""
