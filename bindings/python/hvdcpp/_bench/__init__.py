"""hvdbench: times the collectives and training steps of hvdcpp, and of its peers.

`cli` and `flags` work without torch. The other modules need it, and expect `hvd.init()` to have run.
"""
