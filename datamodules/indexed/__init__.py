"""Reading and writing the indexed token files of fairseq and Megatron-LM, as DistiLLM uses them."""
