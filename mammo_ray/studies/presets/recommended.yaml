name: recommended
description: ConvNeXt-T from ImageNet-22k, fine-tuned on standardised lesion windows and scored over eight flips and turns.

stages:
  mammograms:
    input: {unit: roi, size: 128, context: 2.0, surround: 1.5, normalise: sample}
    augment: {rotation: 180, shift: 0.04, zoom: 0.18, keep_aspect: true, flip_horizontal: true, intensity: 0.2}
    network: {backbone: convnext_tiny.fb_in22k, drop_path: 0.1, output: sigmoid, zero_output: true}
    training:
      epochs: 24
      batch_size: 32
      learning_rate: 0.00015
      weight_decay: 0.05
      schedule: cosine
      warmup: 0.1
      label_smoothing: 0.1
    test_views: 8

arms:
  recommended: {stages: [mammograms]}

split: {folds: 5, validation: 0.1}
