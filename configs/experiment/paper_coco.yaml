# @package _global_
defaults:
  - override /model: paper
  - override /recipe: paper
  - override /text: char_cnn_rnn
  - override /data: coco

data:
  fit: squash
  margin: false
recipe:
  halve_every_epochs: 50
  kl_weight: 2
train:
  batch_size: 8
  max_epochs: 200
checkpoint:
  every_minutes: 15
