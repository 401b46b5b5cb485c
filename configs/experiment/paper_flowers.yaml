# @package _global_
defaults:
  - override /model: paper
  - override /recipe: paper
  - override /text: char_cnn_rnn
  - override /data: flowers

data:
  fit: squash
train:
  batch_size: 10
  max_epochs: 600
checkpoint:
  every_minutes: 15
