"""Runs a function as the ranks of a job, in the tasks of a Spark cluster."""

try:
    import pyspark  # noqa: F401
except ModuleNotFoundError as _error:
    if _error.name != "pyspark":
        raise
    raise ModuleNotFoundError(
        "hvdcpp.spark needs PySpark. Install it with: pip install pyspark", name="pyspark"
    ) from None

from hvdcpp.spark.runner import run, run_elastic

__all__ = ["run", "run_elastic"]
