name: mstl
description: Patchless multi-stage transfer from ImageNet through cell lines, beside
  the same recipe without the cells.
data:
  mammograms:
  - /tmp/sample/dataset
plugins: []
arms:
  control:
    stages:
    - name: mammograms
      data: mammograms
      task: classification
      input:
        unit: image
        size: 32
        context: 1.6
        window_mm: null
        window_pixels: null
        surround: 1.0
        clahe_clip: 2.0
        clahe_tiles: 8
        normalise: imagenet
      augment:
        rotation: 30.0
        shift: 0.1
        zoom: 0.0
        keep_aspect: false
        shear: 0.0
        flip_horizontal: true
        flip_vertical: true
        intensity: 0.0
      network:
        backbone: test_efficientnet
        weights: null
        weights_prefix: null
        pretrained: false
        frozen: false
        frozen_layers: 0
        train_batch_norm: null
        drop_path: 0.0
        attention: none
        attention_reduction: 16
        pooling: average
        dropout: 0.0
        dense: []
        activation: relu
        output: softmax
        zero_output: false
      training:
        epochs: 25
        passes: 1
        batch_size: 4
        accumulate: 1
        loss: cross_entropy
        focal_gamma: 2.0
        class_weights: null
        sampling: shuffle
        clip_norm: null
        optimizer: adamw
        learning_rate: 0.001
        momentum: 0.96
        weight_decay: 0.0
        l2: 0.001
        layer_decay: 1.0
        schedule: exponential
        decay_rate: 0.96
        warmup: 0.0
        label_smoothing: 0.0
        keep: last
        patience: null
        precision: auto
      test_views: 1
    ensemble: []
    search: null
    leak: null
normal_images: leave_out
split:
  method: kfold
  folds: 3
  repeats: null
  validation: 0.5
  group_by: null
  seed: 0
max_folds: 1
seed: 0
seeds: 1
start_from: null
evaluation:
  comparisons: []
  threshold: 0.5
  target_sensitivity: 0.9
  subgroups: null
  reference: null
  resamples: 100
resources:
  device: auto
  workers: 1
  threads: null
  fits_per_gpu: 1
  max_concurrent_fits: null
  compile: false
  dashboard: false
  checkpoint_seconds: 60.0
  retries: 3
  wait_minutes: 30.0
tracking:
  mlflow: null
  wandb: null
