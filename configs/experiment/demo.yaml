# @package _global_
# The fast recipe at 32 px, without the critics, which need a download, and the settings that go with them.
defaults:
  - override /recipe: fast
  - override /text: word
  - override /data: demo

text:
  features: pixels
  steps: 600
model:
  scales: [16, 32]
  width: 128
  discriminator_width: 48
  outer_res_blocks: true
recipe:
  feature_critics: false
  narrow_discriminators: false
  learning_rate: 2.0e-3
  soap_rate: 0
  warm_start_steps: 0
  code_init_gain: 1
  full_rate_head_width: null
  agreement_weight: 0
  kl_weight: 0.1
  decay_share: 0.4
  average: 0.99
train:
  max_steps: 1200
evaluate:
  metrics: []
