description: Which side outputs get a discriminator. The paper found that more scales raise the Inception Score.
overrides:
  - recipe=paper
  - evaluate.every_steps=500
variants:
  all: []
  top_only:
    - model.drop_scales=[0,1]
  top_and_lowest:
    - model.drop_scales=[1]
  top_and_middle:
    - model.drop_scales=[0]
