"""hvdrun's side of one running job.

spec         what runs where, and with which variables
job          waits for the ranks, and ends them all on a failure or a signal
rank         the connection to one rank's agent
verdict      finds the rank that failed first, the culprit, and words the last line
hints        the causes that a rank's own message leaves out: a `ulimit`, no input, or no torchrun
unjoined     the notice for Python ranks that do not use hvdcpp
console      merges the ranks' output into whole lines
logs         the files of --output-filename
time_report  the table of --report
"""
