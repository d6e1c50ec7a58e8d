extends: recommended
name: recommended-large
description: The recommended recipe with larger networks and inputs, for GPUs and full-resolution images. Unmeasured.

stages:
  mammograms:
    input: {size: 280}
    network: {backbone: vit_base_patch14_dinov2.lvd142m, zero_output: true}
    training: {epochs: 30, learning_rate: 0.00005}
    test_views: 8

arms:
  recommended-large:
    stages: [mammograms]
    ensemble:
      - {}
      - network.backbone: convnext_small.fb_in22k
        input.size: 288
        input.context: 2.0
        training.learning_rate: 0.0001
        training.layer_decay: 1
