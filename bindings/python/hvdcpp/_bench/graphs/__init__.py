"""`hvdbench train` for TensorFlow and JAX, which trace a step into a graph. Nothing here needs torch."""
