"""The CAT, or Compress and Attend Transformer (Prakash, Puli and Ranganath, arXiv 2511.05313), and its baseline.

A CAT cuts a sequence into *chunks* of equally many tokens. A small transformer, the *compressor*, turns each finished
chunk into one vector, its *summary*. The *decoder* predicts the next token from the tokens of the present chunk and the
summaries of the earlier ones. The *dense* model is the baseline: an ordinary causal transformer of the same blocks.

The ``published`` variant is the paper's. The ``improved`` variant has the same parameters and the same cache, and makes
the most recent text easier to find, which a small model otherwise takes very long to learn:

- Each summary's rotary position is one more than the previous summary's.
- The input that predicts a chunk's first token includes the newest summary and the token before it.
- Chunks of every size share the weights of the projection by each token's distance from the end of its chunk.
"""
