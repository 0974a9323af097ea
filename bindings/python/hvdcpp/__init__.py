"""An embeddable runtime for data-parallel training. The PyTorch API is `hvdcpp.torch`."""

__version__ = "0.1.0"
