"""Runs hvdrun as a child of the driver, and a Spark job whose tasks offer it their slots."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import pickle
import signal
import tempfile
import time
from collections.abc import Iterator, Mapping
from typing import Any, Callable, TextIO

import pyspark

from hvdcpp._helpers import helper_command
from hvdcpp._launcher.call.caller import child_hvdrun, copy_output, results_of
from hvdcpp._launcher.call.exchange import Exchange
from hvdcpp._launcher.call.invitation import Invitation, listen
from hvdcpp._launcher.call.task import offer_slot
from hvdcpp._launcher.call.task_supervisor import Request
from hvdcpp._settings import SETTINGS
from hvdcpp.spark.task import _GPUS_VARIABLE

_REPORT_VARIABLE = SETTINGS["report"].variable
# Spark logs a warning for each task that it cancels, so tasks get a moment to return by themselves.
_RETURN_SECONDS = 2.0
_LINGER_SECONDS = 1.0
_CANCEL_SECONDS = 0.5
_CANCEL_TRIES = 60


def call_in_tasks(
    context: pyspark.SparkContext,
    call: bytes,
    request: Request,
    variables: Mapping[str, str],
    stdout: TextIO,
    stderr: TextIO,
) -> list[Any]:
    """`call` is a pickled function with its args and kwargs. Returns its results in rank order.

    The ranks get `variables`. Like the secrets, those travel in Spark's task, which a site can encrypt.
    """
    spans_hosts = str(context.master).partition("[")[0] != "local"
    with contextlib.ExitStack() as cleanup:
        # The driver's search path means nothing on other hosts.
        exchange = cleanup.enter_context(contextlib.closing(Exchange([pickle.dumps([]), call], spans_hosts)))
        listener, invitation = listen(spans_hosts)
        tasks = _Tasks(context, invitation, request, {**variables, **exchange.variables()})
        cleanup.callback(tasks.end)
        with listener, tempfile.TemporaryFile("w+") as file:
            json.dump(request._replace(secret=invitation.secret), file)
            file.seek(0)
            fds = file.fileno(), listener.fileno()
            command = helper_command("call.task_supervisor", *map(str, (os.getpid(), *fds)))
            report = {_REPORT_VARIABLE: variables.get(_REPORT_VARIABLE, "0")}  # hvdrun prints the table.
            hvdrun = cleanup.enter_context(child_hvdrun(command, report, fds))
        tasks.start(on_failure=functools.partial(hvdrun.send_signal, signal.SIGINT))
        last_words = copy_output(hvdrun, stdout, stderr)
        exit_code, error = hvdrun.wait(), tasks.error
        if exit_code == 0:
            tasks.await_return()
    if error and exit_code in (-signal.SIGINT, 128 + signal.SIGINT):
        raise RuntimeError(f"run: the Spark job has failed: {error}") from error
    return results_of(exchange, exit_code, last_words)


class _Tasks:
    """The Spark job. A thread waits for it, in a job group of its own."""

    def __init__(
        self,
        context: pyspark.SparkContext,
        invitation: Invitation,
        request: Request,
        variables: Mapping[str, str],
    ) -> None:
        self.error: Exception | None = None
        self._context = context
        self._invitation = invitation
        self._variables = variables
        self._count = request.max_size
        self._may_have_waiting_tasks = request.max_size > request.min_size
        self._group = f"hvdcpp.spark.run.{os.urandom(4).hex()}"
        self._thread: pyspark.InheritableThread | None = None

    def start(self, on_failure: Callable[[], None]) -> None:
        self._thread = pyspark.InheritableThread(functools.partial(self._run, on_failure), daemon=True)
        self._thread.start()

    def await_return(self) -> None:
        if self._thread and not self._may_have_waiting_tasks:
            self._thread.join(_RETURN_SECONDS)

    def end(self) -> None:
        for _ in range(_CANCEL_TRIES):  # Cancelling does nothing until the thread has submitted the job.
            if not (self._thread and self._thread.is_alive()):
                return
            with contextlib.suppress(Exception):  # The context may have been stopped.
                self._context.cancelJobGroup(self._group)
            self._thread.join(_CANCEL_SECONDS)

    def _run(self, on_failure: Callable[[], None]) -> None:
        try:
            self._context.setJobGroup(self._group, "hvdcpp.spark.run", interruptOnCancel=True)
            slots = self._context.parallelize(range(self._count), self._count)
            slots.mapPartitions(
                functools.partial(_task, self._invitation, self._variables, self._may_have_waiting_tasks)
            ).collect()
        except Exception as error:
            self.error = error
            on_failure()


def _task(
    invitation: Invitation, variables: Mapping[str, str], lingers: bool, _partition: object
) -> Iterator[None]:
    task = pyspark.TaskContext.get()
    gpus = task.resources().get("gpu") if task else None
    devices = {_GPUS_VARIABLE: ",".join(gpus.addresses)} if gpus else {}
    offer_slot(invitation, {**devices, **variables})
    if lingers:  # Until the Spark job is cancelled, a waiting task would take this slot and find no hvdrun.
        time.sleep(_LINGER_SECONDS)
    return iter(())
