"""The agent: a small process that is the parent of one rank.

main          starts the rank, passes signals on to it, and clears up after it
protocol      the connections to hvdrun, and the messages on them
relay         the threads that carry the rank's standard streams
reports       the socket on which the rank's runtime reports events
python_watch  finds out whether the rank runs Python without hvdcpp
"""
