"""The back end for NVIDIA cards from sm_80 on: one CUDA graph for each bucket, and a few Triton kernels."""
