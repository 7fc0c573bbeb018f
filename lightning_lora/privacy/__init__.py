"""Differential privacy for each training row, by DP-SGD (Abadi et al., arXiv 1607.00133).

Each update samples every row independently, clips each sampled row's gradient, and adds Gaussian noise to the sum.
"""
