extends: mstl-quick
name: demo
description: The staged study with a small network from random weights, on generated phantoms.

set:
  input.size: 64
  network.backbone: test_resnet
  network.pretrained: false
  network.frozen_layers: 0
  stages.mammograms.input.clahe_clip: null
  stages.cells.training.passes: {samples: 144}
  training.learning_rate: 0.003
  test_views: 1
  epochs: 13

split: {folds: 3, validation: 0.25}
