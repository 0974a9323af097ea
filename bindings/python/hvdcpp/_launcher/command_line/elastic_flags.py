from hvdcpp._launcher.command_line.flags import FLAGS_BY_GROUP
from hvdcpp._settings import SETTINGS

FURTHER_ELASTIC_FLAGS = FLAGS_BY_GROUP["elastic limits"]
TIMEOUT_VARIABLE = SETTINGS["elastic_timeout"].variable
