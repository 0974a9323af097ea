"""Jobs that outlive their ranks: elastic ones, and those with a state directory.

A commit travels from rank 0 to its agent (`courier`), on to hvdrun (`keeper`) and to the disk
(`store`). After a failure or a change of hosts (`discovery`, `pool`), the `supervisor` starts all
ranks again as a new `attempt`, and the last commit travels back.
"""
