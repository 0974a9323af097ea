"""The launcher's side of jobs that outlive their ranks: elastic ones, and those with a state directory.

A commit travels from rank 0 to a process on its host (`uploader`), on to hvdrun (`commit_store`) and to the
disk (`state_directory`). After a failure or a change of hosts (`discovery`), the `restarter` asks the
`policy` whether and where to go on. It then starts all ranks again as a new `attempt`, and the last commit
travels back to them. The `supervisor` is hvdrun's restarter; Spark and Ray have their own.
"""
