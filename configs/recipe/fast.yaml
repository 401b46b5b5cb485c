# @package _global_
# docs/recipes.md explains these settings.
model:
  modulation: true
  standardise_text: true
  outer_res_blocks: false
  residual_above: 64
recipe:
  name: fast
  learning_rate: 1.5e-3
  betas: [0.0, 0.99]
  halve_every_epochs: null
  kl_weight: 1
  captions_per_text: 2
  soap_rate: 3.5e-3
  full_rate_width: 512
  full_rate_head_width: 16
  feature_critics: true
  backbone: convnext
  critic_min_scale: 64
  progressive_fraction: 0.5
  close_up_share: 0.3
  agreement_weight: 2
  spectral_norm: false
  standardise_features: true
  nested_every: 5
  grow_residual: true
  warm_start_steps: 200
  code_init_gain: 4
  narrow_discriminators: true
  shift: 0.1
  decay_share: 0.2
  average: 0.995
