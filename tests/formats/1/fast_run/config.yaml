seed: 0
data:
  path: patches
  layout: auto
  test_share: 0.1
  split_seed: 0
  fit: crop
  margin: true
text:
  encoder: word
  name: sentence-transformers/all-MiniLM-L6-v2
  steps: 5
  features: pixels
model:
  scales:
  - 8
  - 16
  drop_scales: []
  width: 32
  halve_at:
  - 16
  grown_at: []
  residual_at: []
  always_stretch: false
  res_blocks: 1
  outer_res_blocks: false
  padding: zeros
  code_dim: 8
  noise_dim: 8
  discriminator_width: 8
  local_maps: {}
  shared_discriminator: false
  augment_conditioning: true
  modulation: true
  standardise_text: true
recipe:
  learning_rate: 0.0015
  betas:
  - 0.0
  - 0.99
  halve_every_epochs: null
  kl_weight: 1.0
  local_weight: 1.0
  l1_weight: 1.0
  captions_per_text: 2
  feature_critics: true
  backbone: convnext
  close_up_share: 0.3
  spectral_norm: false
  standardise_features: true
  nested_every: 5
  agreement_weight: 2.0
  grain_weight: 30.0
  soap_rate: 0.0035
  full_rate_width: 512
  grow_residual: true
  warm_start_steps: 200
  hurry_steps: 500
  narrow_discriminators: true
  shift: 0.1
  decay_share: 0.2
  average: 0.995
init:
  model: null
  grow: false
train:
  batch_size: 4
  max_steps: 25
  max_epochs: null
  max_minutes: null
  flip: true
  device: auto
  precision: auto
  accumulate: 1
  recompute: false
  compile: false
  cuda_graphs: false
  deterministic: false
log:
  every_steps: 5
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
