# @package _global_
data:
  layout: demo
  margin: false
train:
  flip: false # The captions name left and right.
