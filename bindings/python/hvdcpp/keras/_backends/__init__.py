"""What differs between the backends of Keras. Only the module of the backend in use is imported.

Each module has the same names:

- `adapter` is hvdcpp's adapter for the framework, and `run` its decorator for elastic training.
- `Reducer(options)` all-reduces the gradients of one optimizer and checks its replicas.
- `was_reduced` tells which gradients a distributed tape has reduced already.
- `as_tensor`, `zeros_like`, `zero_variable`, `cond` and `is_eager` serve the accumulation of gradients.
- `broadcast_variables` and `evaluate` serve the callbacks and the collectives on values.
- `untransformed` keeps the framework's compiler from rewriting a Python function.
- `PASSES_STATE` says whether the optimizer's state may be passed around as values, by `stateless_apply`.
"""
