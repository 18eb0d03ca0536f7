"""`@triton.jit` helpers shared by the kernels. Each operates on vectors with one element per lane."""
