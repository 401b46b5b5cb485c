# 16, 32 and 64 px, for a laptop. These are the defaults of ModelConfig.
scales: [16, 32, 64]
