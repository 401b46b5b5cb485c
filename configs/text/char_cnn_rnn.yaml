# The paper's encoder, trained on the dataset first.
encoder: char_cnn_rnn
