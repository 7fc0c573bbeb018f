"""The CAT, or Compress and Attend Transformer (Prakash, Puli and Ranganath, arXiv 2511.05313), and its baseline.

A CAT cuts a sequence into *chunks* of equally many tokens. A small transformer, the *compressor*, turns each finished
chunk into one vector, its *summary*. The *decoder* predicts the next token from the tokens of the present chunk and the
summaries of the earlier ones. The *dense* model is the baseline: an ordinary causal transformer of the same blocks.
"""
