name: cbam
description: A frozen ResNet-50 on lesion windows, with channel attention, spatial attention, both and neither.

stages:
  mammograms:
    # 128 pixels of 0.35 mm.
    input: {unit: roi, size: 224, window_mm: 44.8, window_pixels: 128}
    augment: {rotation: 40, shift: 0.2, zoom: 0.2, shear: 0.2, flip_horizontal: true}
    network: {backbone: resnet50.tv_in1k, frozen: true, pooling: flatten, dense: [256, 128]}
    training: {epochs: 100, batch_size: 32, optimizer: adam, learning_rate: 0.00002, keep: best}

arms:
  none: {stages: [mammograms]}
  channel: {stages: [mammograms], set: {network.attention: channel}}
  spatial: {stages: [mammograms], set: {network.attention: spatial}}
  both: {stages: [mammograms], set: {network.attention: both}}

split: {folds: 10, repeats: 5, validation: 0.1}
evaluation:
  threshold: 0.5
  comparisons: [[both, none], [channel, none], [spatial, none]]
