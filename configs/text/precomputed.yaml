# The embeddings in StackGAN's and HDGAN's pickles. Such a model cannot encode new captions.
encoder: precomputed
