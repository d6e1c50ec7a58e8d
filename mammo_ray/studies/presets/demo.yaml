extends: mstl
name: demo
description: The staged study with a small network from random weights, on generated phantoms.

set:
  input.size: 64
  network.backbone: test_resnet
  network.pretrained: false
  stages.mammograms.network.dense: [32]
  stages.mammograms.network.dropout: 0.1
  stages.mammograms.input.clahe_clip: null
  training.optimizer: adamw
  training.learning_rate: 0.003
  training.schedule: cosine
  epochs: 12

split: {folds: 3}
