# @package _global_
# The paper's second stage, on a frozen 256 px model: pass that with --from. It gives the other settings.
model:
  scales: [64, 128, 256, 512]
init:
  grow: true
