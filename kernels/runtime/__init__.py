"""Host-side support for the kernels: custom operators, launches and buffers."""
