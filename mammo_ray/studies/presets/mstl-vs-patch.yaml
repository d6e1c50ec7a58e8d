extends: mstl
name: mstl-vs-patch
description: Multi-stage transfer against a lesion-patch classifier grown into a whole-image one.

stages:
  patches:
    input: {unit: roi, size: 224, context: 1.6, clahe_clip: 2.0}
    augment: {rotation: 30, shift: 0.1, flip_horizontal: true, flip_vertical: true}
    network: {backbone: resnet50.tv_in1k}
    training: {epochs: 50, batch_size: 16, optimizer: adam, learning_rate: 0.0001, keep: best}

arms:
  patch:
    stages: [patches, mammograms]
    set:
      stages.mammograms.network: {backbone: resnet50.tv_in1k, pooling: pyramid, dropout: 0.6, dense: [256, 128]}
      stages.mammograms.training.optimizer: adam
      stages.mammograms.training.learning_rate: 0.0001
  mstl-resnet:
    stages: [cells, mammograms]
    set:
      network.backbone: resnet50.tv_in1k
      training.optimizer: adam
      # As in mstl-robustness: these two keep Adam from switching off the eight units.
      training.warmup: 0.01
      stages.mammograms.network.activation: leaky_relu
      stages.mammograms.network.dense: [1024, 8]
      stages.mammograms.network.output: sigmoid

evaluation:
  comparisons: [[mstl-resnet, patch]]
