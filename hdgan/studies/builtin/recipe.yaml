description: Each component of the fast recipe at 64 px, reset in turn. Some affect speed, so the budget is in minutes.
overrides:
  - recipe=fast
  - train.max_minutes=10
  - evaluate.every_steps=1000
variants:
  fast: []
  no_critics:
    - recipe.feature_critics=false
  resnet18_backbone:
    - recipe.backbone=resnet18
  no_close_up:
    - recipe.close_up_share=0
  raw_features:
    - recipe.standardise_features=false
  spectral_norm:
    - recipe.spectral_norm=true
  no_shift:
    - recipe.shift=0
  no_soap:
    - recipe.soap_rate=0
  nested_every_step:
    - recipe.nested_every=1
  wide_discriminators:
    - recipe.narrow_discriminators=false
  no_agreement:
    - recipe.agreement_weight=0
  outer_res_blocks:
    - model.outer_res_blocks=true
  no_warm_start:
    - recipe.warm_start_steps=0
    - recipe.code_init_gain=1
  no_modulation:
    - model.modulation=false
  raw_text:
    - model.standardise_text=false
  no_average:
    - recipe.average=0
  no_decay:
    - recipe.decay_share=0
  paper_adam:
    - recipe.learning_rate=2e-4
    - recipe.betas=[0.5,0.999]
  paper_conditioning:
    - recipe.kl_weight=4
    - recipe.captions_per_text=4
