description: A pretrained sentence encoder against the two that train on the dataset.
overrides:
  - evaluate.every_steps=500
variants:
  minilm:
    - text=minilm
  word:
    - text=word
  char_cnn_rnn:
    - text=char_cnn_rnn
