"""Turns hvdrun's command line into `Options`.

flags        the table of flags, and the help that lists them
values       the parsers of the flags' values
config_file  reads horovodrun's YAML file as if its keys were flags
torchrun     turns the flags of torchrun into those of hvdrun
options      goes through the command line, and puts the result together
"""
