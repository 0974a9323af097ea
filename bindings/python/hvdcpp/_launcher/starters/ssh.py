"""The ssh options of a job, which the preflight and mpirun share."""

from __future__ import annotations

import re
from typing import NamedTuple

CONNECT_SECONDS = 6
_PLAIN_WORD = re.compile(r"[\w/.+@-]+", re.ASCII)
_IDENTITY_VARIABLE = "HVDCPP_SSH_IDENTITY_FILE"


class Ssh(NamedTuple):
    port: int | None
    identity_file: str | None
    connect_seconds: int = CONNECT_SECONDS

    def options(self) -> list[str]:
        """Words without spaces or quotes: mpirun splits them again, and copies them to remote shells."""
        words = ["-o", "BatchMode=yes", "-o", f"ConnectTimeout={self.connect_seconds}"]
        if self.port:
            words += ["-p", str(self.port)]
        if self.variables():
            words += ["-o", f"IdentityFile=${{{_IDENTITY_VARIABLE}}}"]
        elif self.identity_file:
            words += ["-i", self.identity_file]
        return words

    def variables(self) -> dict[str, str]:
        """A path that is not a plain word travels in a variable, which ssh (8.4 on) expands itself."""
        if self.identity_file and not _PLAIN_WORD.fullmatch(self.identity_file):
            return {_IDENTITY_VARIABLE: self.identity_file}
        return {}
