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
  width: 4
  halve_at:
  - 8
  - 16
  - 32
  - 64
  - 128
  - 256
  - 512
  - 1024
  always_stretch: false
  res_blocks: 1
  padding: zeros
  code_dim: 2
  noise_dim: 2
  discriminator_width: 8
  local_maps: {}
  modulation: true
  standardise_text: true
recipe:
  learning_rate: 0.0015
  betas:
  - 0.0
  - 0.99
  halve_every_epochs: null
  kl_weight: 2.0
  local_weight: 1.0
  captions_per_text: 2
  feature_critics: false
  narrow_discriminators: true
  shift: 0.1
  decay_share: 0.4
  average: 0.995
train:
  batch_size: 4
  max_steps: 30
  max_epochs: null
  max_minutes: null
  flip: true
  device: auto
  precision: fp32
  accumulate: 1
  recompute: false
  compile: false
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
