name: mstl
description: Patchless multi-stage transfer from ImageNet through cell lines, beside the same recipe without the cells.

stages:
  cells:
    data: cells
    input: {unit: cell, size: 227}
    augment: {rotation: 90, shift: 0.1, flip_vertical: true}
    network: {backbone: efficientnet_b2.ra_in1k}
    training: &training
      epochs: 150
      # The paper's epochs held this many augmented copies, and its rate falls once an epoch.
      passes: {samples: 14280}
      batch_size: 16
      optimizer: adagrad
      learning_rate: 0.001
      schedule: exponential
      decay_rate: 0.96
  mammograms:
    input: {unit: image, size: 227, clahe_clip: 2.0}
    augment: {rotation: 30, shift: 0.1, flip_horizontal: true, flip_vertical: true}
    network: {backbone: efficientnet_b2.ra_in1k, dropout: 0.6, dense: [1024, 8, 8]}
    training: {<<: *training, passes: {samples: 7875}, l2: 0.001}

arms:
  mstl: {stages: [cells, mammograms]}
  control: {stages: [mammograms]}

split: {folds: 5, validation: 0.25}
evaluation:
  threshold: 0.5
  comparisons: [[mstl, control]]
