extends: recommended
name: recommended-large
description: Three of the recommended networks on larger inputs, for GPUs and full-resolution images. Unmeasured.

stages:
  mammograms:
    input: {size: 256}
    training: {epochs: 30}

arms:
  recommended-large:
    stages: [mammograms]
    ensemble: [{}, {input.context: 1.4}, {input.context: 2.6}]
