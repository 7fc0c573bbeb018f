"""The token files of fairseq and Megatron-LM, as DistiLLM uses them: their format, their rows, and making them."""
