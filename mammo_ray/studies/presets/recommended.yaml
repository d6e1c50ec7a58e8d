name: recommended
description: Self-supervised and ImageNet-22k backbones, fine-tuned on lesion windows and averaged.

stages:
  mammograms:
    input: {unit: roi, size: 112, context: 1.6, surround: 1.5, normalise: sample}
    augment: {rotation: 180, shift: 0.04, zoom: 0.18, keep_aspect: true, flip_horizontal: true, intensity: 0.2}
    network: {backbone: vit_small_patch14_dinov2.lvd142m, drop_path: 0.1, output: sigmoid}
    training:
      epochs: 14
      batch_size: 32
      learning_rate: 0.00008
      layer_decay: 0.8
      weight_decay: 0.05
      schedule: cosine
      warmup: 0.1
      label_smoothing: 0.1
    test_views: 4

arms:
  recommended:
    stages: [mammograms]
    ensemble:
      - {}
      - network.backbone: convnext_tiny.fb_in22k
        network.zero_output: true
        input.size: 128
        input.context: 2.0
        training.epochs: 12
        training.learning_rate: 0.00015
        training.layer_decay: 1

split: {folds: 5, validation: 0.1}
