extends: mstl
name: mstl-quick
description: Multi-stage transfer and its control, with a smaller network and a recipe that learns on a laptop.

stages:
  cells:
    input: {size: 64}
    network: &network {backbone: efficientnet_b0.ra_in1k, frozen_layers: 6, dropout: 0.2, zero_output: true}
    training: &training
      epochs: 4
      passes: {samples: 900}
      optimizer: adamw
      learning_rate: 0.001
      weight_decay: 0.05
      schedule: cosine
      warmup: 0.1
  mammograms:
    input: {size: [320, 160]}
    augment: {rotation: 10, shift: 0.03}
    network: {<<: *network, dense: []}
    training: {<<: *training, epochs: 5, passes: 1, l2: 0}
    test_views: 4

split: {validation: 0.1}
