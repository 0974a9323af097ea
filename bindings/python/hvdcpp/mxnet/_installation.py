"""Importing this checks that MXNet is installed and works."""

from hvdcpp._core.frameworks import require

_PACKAGES = "mxnet==1.9.1 'numpy<1.24'"
try:
    require("hvdcpp.mxnet", "mxnet", "1.9.1", _PACKAGES)
except AttributeError as error:
    # MXNet uses names that NumPy has since removed.
    if "numpy" not in str(error).lower():
        raise
    raise ImportError(f"MXNet cannot be imported beside this NumPy. Run: pip install {_PACKAGES}") from None
