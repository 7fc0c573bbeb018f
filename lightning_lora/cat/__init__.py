"""The CAT transformer (Prakash, Puli and Ranganath, arXiv 2511.05313) and its dense baseline."""
