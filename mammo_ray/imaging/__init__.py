"""Decoding, breast and lesion crops, cell segmentation and input preparation: arrays only."""
