# @package _global_
defaults:
  - override /model: paper
  - override /recipe: paper
  - override /text: char_cnn_rnn
  - override /data: birds

data:
  fit: squash
train:
  batch_size: 10
  max_epochs: 500
checkpoint:
  every_minutes: 15
