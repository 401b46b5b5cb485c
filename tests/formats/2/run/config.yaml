format: 2
seed: 0
data:
  path: patches
  layout: auto
  captions: null
  caption_column: null
  image_column: null
  test_share: 0.1
  val_fraction: 0.0
  split_seed: 0
  fit: crop
  margin: true
  reader_version: 2
text:
  encoder: word
  name: sentence-transformers/all-MiniLM-L6-v2
  steps: 5
  features: pixels
  max_unreadable_fraction: 0.01
  truncate: false
model:
  scales:
  - 16
  - 32
  drop_scales: []
  width: 16
  halve_at:
  - 32
  grown_at: []
  residual_at: []
  residual_above: 16
  always_stretch: false
  res_blocks: 1
  outer_res_blocks: false
  padding: zeros
  code_dim: 8
  noise_dim: 8
  discriminator_width: 8
  local_maps: {}
  shared_discriminator: false
  critic_width: 16
  augment_conditioning: true
  modulation: true
  standardise_text: true
recipe:
  learning_rate: 0.0015
  betas:
  - 0.0
  - 0.99
  halve_every_epochs: null
  decay_share: 0.2
  min_lr_factor: 0.05
  fine_tune_warmup_steps: 200
  full_rate_width: 512
  full_rate_head_width: 16
  soap_rate: 0.0035
  soap_beta: 0.95
  soap_covariance_interval: 4
  soap_basis_interval: 14
  soap_basis_lag: 5
  average: 0.995
  calibration_images: 8
  kl_weight: 1.0
  local_weight: 1.0
  l1_weight: 1.0
  captions_per_text: 2
  nested_every: 5
  narrow_discriminators: true
  feature_critics: true
  backbone: convnext
  critic_min_scale: 16
  extra_backbones: {}
  progressive_fraction: 0.5
  scale_warmup_steps: 40
  mismatch_weight: 0.25
  text_match_weight: 1.0
  spectral_norm: false
  standardise_features: true
  normalizer_images: 8
  shift: 0.1
  cutout: 0.0
  close_up_share: 0.3
  close_up_min_step: 1000
  close_up_warmup_steps: 150
  close_up_warmup_fraction: 0.04
  close_up_text_match_weight: 2.0
  close_up_max_upsampled_scale: 64
  agreement_weight: 2.0
  grain_weight: 0.0
  warm_start_steps: 200
  warm_start_weight: 30.0
  code_init_gain: 4.0
  grow_residual: true
init:
  model: null
  grow: false
train:
  batch_size: 4
  max_steps: 30
  max_epochs: null
  max_minutes: null
  flip: true
  flip_directional: false
  device: cpu
  precision: fp32
  accumulate: 1
  recompute: false
  compile: false
  cuda_graphs: false
  deterministic: false
log:
  every_steps: 10
  samples_every_steps: 500
checkpoint:
  every_steps: null
  every_minutes: 2.0
  keep: 1
evaluate:
  metrics: []
  samples: 256
  seed: 0
  scale: null
  references: 256
  score_real: false
  batch_size: 16
  every_steps: 2500
  best_by: null
