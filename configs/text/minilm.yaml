# A pretrained text model; text.name selects another.
encoder: minilm
