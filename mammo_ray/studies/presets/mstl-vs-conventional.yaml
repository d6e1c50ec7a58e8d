extends: mstl
name: mstl-vs-conventional
description: Multi-stage transfer against a frozen ImageNet ResNet-50 with only its last layer trained.

arms:
  conventional:
    stages: [mammograms]
    set:
      network: {backbone: resnet50.tv_in1k, frozen: true, output: sigmoid}
      training.optimizer: adam
      training.l2: 0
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
  mstl: {stages: [cells, mammograms]}

evaluation:
  comparisons: [[mstl-resnet, conventional], [mstl, conventional]]
