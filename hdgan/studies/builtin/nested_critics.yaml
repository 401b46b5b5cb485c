description: Each component of the fast recipe for sizes above 64 px, reset in turn. It needs a GPU.
overrides:
  - model=large
  - recipe=fast
  - train.batch_size=32
  - train.max_steps=1800
variants:
  fast: []
  top_critics_only:
    - recipe.critic_min_scale=null
  no_residual_outputs:
    - model.residual_above=null
  all_scales_at_once:
    - recipe.progressive_fraction=0
  full_rate_heads:
    - recipe.full_rate_head_width=null
