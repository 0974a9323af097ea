"""hvdbench: times the collectives and training steps of hvdcpp, and of its peers.

`cli` picks `torch_run`, or `graphs` for TensorFlow and JAX. What those two share imports no framework.
All modules but `cli` and `flags` expect `hvd.init()` to have run.
"""
