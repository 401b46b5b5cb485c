# The paper's losses and optimizer. These are the defaults of RecipeConfig.
name: paper
