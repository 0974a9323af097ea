"""The program of each rank that `hvdcpp.run` starts."""

import pickle
import sys

import cloudpickle

from hvdcpp._launcher.call.exchange import connect_to_caller


def main() -> None:
    with connect_to_caller() as caller:
        # The search path comes first, because a function from one of the caller's modules is pickled by name.
        search_path = pickle.loads(caller.recv_bytes())
        sys.path[:] = dict.fromkeys([*search_path, *sys.path])
        function, args, kwargs = pickle.loads(caller.recv_bytes())
        result = function(*args, **kwargs)
        caller.send_bytes(cloudpickle.dumps(result))
        caller.recv_bytes()


if __name__ == "__main__":
    main()
