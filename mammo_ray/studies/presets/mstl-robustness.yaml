extends: mstl
name: mstl-robustness
description: Multi-stage transfer with three backbones and three optimisers.

# Adam's first steps can switch off all eight ReLU units for good. Every arm gets the same remedy, so that arms
# differ only as the paper's did.
stages:
  cells:
    training: {warmup: 0.01}
  mammograms:
    network: {activation: leaky_relu}
    training: {warmup: 0.01}

arms:
  efficientnet-adagrad: {stages: [cells, mammograms]}
  efficientnet-adam: {stages: [cells, mammograms], set: {training.optimizer: adam}}
  efficientnet-sgd: {stages: [cells, mammograms], set: {training.optimizer: sgd}}
  resnet-adagrad:
    stages: [cells, mammograms]
    set: &resnet
      network.backbone: resnet50.tv_in1k
      stages.mammograms.network.dense: [1024, 8]
      stages.mammograms.network.output: sigmoid
  resnet-adam: {stages: [cells, mammograms], set: {<<: *resnet, training.optimizer: adam}}
  resnet-sgd: {stages: [cells, mammograms], set: {<<: *resnet, training.optimizer: sgd}}
  inception-adagrad:
    stages: [cells, mammograms]
    set: &inception {<<: *resnet, network.backbone: inception_v3.tv_in1k}
  inception-adam: {stages: [cells, mammograms], set: {<<: *inception, training.optimizer: adam}}
  inception-sgd: {stages: [cells, mammograms], set: {<<: *inception, training.optimizer: sgd}}

evaluation:
  comparisons:
    - [efficientnet-adagrad, efficientnet-adam]
    - [efficientnet-adagrad, efficientnet-sgd]
    - [efficientnet-adagrad, resnet-adagrad]
    - [efficientnet-adagrad, inception-adagrad]
