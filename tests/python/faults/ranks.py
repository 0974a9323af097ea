"""The programs of test_faults.py and test_isolation.py: `python -m faults.ranks FUNCTION ARGUMENT...`."""

import contextlib
import multiprocessing
import os
import re
import signal
import socket
import sys
import threading
import time
from array import array
from pathlib import Path

import hvdcpp
from hvdcpp import _core as hvd
from hvdcpp._core.buffers import collectives as buffers
from support import faults

RANK = int(os.environ["HOROVOD_RANK"])
NOBODY = 65534


def total(number, name=None):
    """The sum over all ranks. A plain buffer lets these ranks start without importing a framework."""
    return buffers.allreduce_(array("q", [number]), name=name, op=hvd.Sum)[0]


def wait_until(condition):
    while not (result := condition()):
        time.sleep(0.01)
    return result


def lose_the_last_rank(fault):
    hvd.init()
    hvd.barrier()
    if hvd.rank() == hvd.size() - 1:
        time.sleep(0.1)
        faults.commit(fault)
    total(1, name="loss")


def raise_beside(kind):
    if RANK == 2:
        {"thread": threading.Thread, "child": multiprocessing.Process}[kind](
            target=time.sleep, args=(100,)
        ).start()
    lose_the_last_rank("raises")


def train_on_after_the_main_thread():
    hvd.init()
    threading.Timer(0.1, lambda: print("sum", total(1))).start()


def skip_init(absent):
    if int(absent) == RANK:
        time.sleep(100)
    # Set only here, because hvdrun's own limit also covers the start of the processes.
    os.environ["HOROVOD_START_TIMEOUT"] = "3"
    hvd.init()


def press_ctrl_c_in_a_collective():
    hvd.init()
    hvd.barrier()
    if RANK == 0:
        threading.Timer(0.3, faults.commit, ["ctrl-c"]).start()
    if RANK == 1:
        # So it neither comes nor leaves, and only the signal can free the others.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        time.sleep(100)
    try:
        total(1)
    except KeyboardInterrupt:
        print("interrupted")
        time.sleep(100)


def save_at_sigterm():
    signals = []
    signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
    hvd.init()
    hvd.barrier()
    if RANK == 0:
        faults.commit("sigterm")
    while total(len(signals)) < hvd.size():
        time.sleep(0.01)
    # Longer than a failed job gets to end.
    time.sleep(1.5 if hvd.rank() == hvd.size() - 1 else 0)
    print("saved by", total(1))


def use_fresh_names():
    arrays = [bytearray(1) for _ in range(100)]

    def kilobytes_after(batches):
        for batch in batches:
            names = (f"step {batch}, tensor {index}" for index in range(len(arrays)))
            handles = [buffers.allreduce_async_(data, name=name) for data, name in zip(arrays, names)]
            for handle in handles:
                hvd.synchronize(handle)
        return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    hvd.init()
    sizes = [kilobytes_after(range(start, start + 100)) for start in range(0, 1000, 100)]
    # A leak shows in every stretch, while MPI's pools grow in some. So this is the lower quartile.
    print("grew by", sorted(after - before for before, after in zip(sizes, sizes[1:]))[2])


def arrive_crosswise(folder, job):
    """Rank 0 of job 0 and rank 1 of job 1 wait in init() together, which looks like one whole job."""
    if int(job) == RANK:
        Path(folder, job).touch()
    else:
        wait_until(lambda: len(os.listdir(folder)) == 2)
        time.sleep(0.3)
    hvd.init()
    print("job", job, "sums to", total(10 + int(job)))


def as_user(user, probe):
    """Prints what `probe` returns in a child of that user."""
    if (child := os.fork()) == 0:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
        print(f"user {user}:", probe())
        os._exit(0)
    os.waitpid(child, 0)


def meeting_place_of(pid):
    with contextlib.suppress(FileNotFoundError):
        descriptors = list(map(os.readlink, Path(f"/proc/{pid}/fd").iterdir()))
        # The flags are those of a socket that listens. A rank holds other names too.
        listening = r"00010000 0005 01 +(\d+) @(hvdcpp\.\S+)"
        for inode, name in re.findall(listening, Path("/proc/net/unix").read_text()):
            if f"socket:[{inode}]" in descriptors:
                return name
    return None


def claim_rank_one_as(user, folder):
    """Before rank 1 comes, a process of that user says to this job's rank 0 what rank 1 would."""

    def claim():
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as guest:
            guest.connect(f"\0{place}")
            with contextlib.suppress(ConnectionError):
                guest.send(f"1 2 {hvdcpp.__version__}".encode())
                if socket.recv_fds(guest, 1024, 1)[1]:
                    return "got the memory"
        return "was turned away"

    if RANK == 0:
        Path(folder, str(os.getpid())).touch()
    else:
        (leader,) = wait_until(lambda: os.listdir(folder))
        place = wait_until(lambda: meeting_place_of(leader))
        as_user(int(user), claim)
    hvd.init()
    print("sum", total(1))


def let_others_read_this_rank():
    def count_readable():
        count = 0
        for path in paths:
            with contextlib.suppress(PermissionError):
                os.close(os.open(path, os.O_RDONLY))
                count += 1
        return f"reads {'all' if count == len(paths) else count}"

    hvd.init()
    total(1)
    own = Path(f"/proc/{os.getpid()}")
    paths = [own / "mem", own / "environ"]
    for span, name in re.findall(r"^(\S+) rw-s \S+ \S+ \S+ +(/.*)", (own / "maps").read_text(), re.MULTILINE):
        paths += [own / "map_files" / span, *[name] * os.path.exists(name)]
    for user in (NOBODY, 0):
        as_user(user, count_readable)
    hvd.barrier()


globals()[sys.argv[1]](*sys.argv[2:])
