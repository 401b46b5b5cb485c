# A small network over words, trained on the dataset first.
encoder: word
