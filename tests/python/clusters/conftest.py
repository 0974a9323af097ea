import os

# By default a call of Ray's starts a cluster if there is none. None may start outside the test hosts.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
