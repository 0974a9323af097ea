import os
import pty
import select
import signal
import subprocess

from launcher.harness import PATIENCE, finish, last_line, read_until, sorted_lines

NO_NOTICE = ["--log-level", "error"]  # These ranks do not call init().


def test_lines_stay_whole_and_on_their_stream(workspace):
    script = workspace.script("""
        os.write(1, b"one ")
        meet()
        time.sleep(0.3)
        os.write(1, b"line \\xff\\nno newline")
        print("error", file=sys.stderr)
    """)
    done = workspace.run("-np", "2", *NO_NOTICE, script)
    assert sorted_lines(done) == [
        f"[{r}] {text}" for r in (0, 1) for text in ("no newline", "one line \udcff")
    ]
    assert sorted(done.stderr.splitlines()) == ["[0] error", "[1] error"]


def test_long_lines_do_not_mix_even_when_the_streams_are_joined(workspace):
    script = workspace.script("""
        for stream in (sys.stdout, sys.stderr):
            print(str(rank) * 3_000_000, file=stream)
    """)
    lines = sorted_lines(workspace.run("-np", "3", *NO_NOTICE, script, stderr=subprocess.STDOUT))
    are_whole = lines == [f"[{rank}] " + str(rank) * 3_000_000 for rank in (0, 0, 1, 1, 2, 2)]
    assert are_whole


def test_a_progress_bar_shows_before_its_line_ends(workspace):
    script = workspace.script("""
        from tqdm import tqdm
        with tqdm(total=2, mininterval=0, bar_format="{n}/{total}") as bar:
            bar.update()
            sys.stdin.read()
    """)
    job = workspace.start("-np", "1", script, stdin=subprocess.PIPE)
    assert read_until(job.stderr.fileno(), b"1/2") == b"[0] 0/2\r[0] 1/2"
    assert finish(job).stderr.endswith("\n")


def test_on_a_terminal_a_line_replaces_a_bar_and_a_prompt_shows(workspace):
    script = workspace.script("""
        os.write(2, b"\\r50%")
        sys.stdin.readline()
        print("epoch 1")
        print("hello", input("name? "))
    """)
    terminal, device = pty.openpty()
    job = workspace.start("-np", "1", script, stdin=subprocess.PIPE, stdout=device, stderr=device, bufsize=0)
    read_until(terminal, b"[0] 50%")
    job.stdin.write(b"\n")
    assert read_until(terminal, b"name? ") == b"\r\x1b[K[0] epoch 1\r\n[0] name? "
    finish(job, b"you\n")
    read_until(terminal, b"hello you\r\n")
    os.close(terminal)
    os.close(device)


def test_only_rank_0_reads_stdin(workspace):
    assert sorted_lines(workspace.run("-np", "3", "cat", input=b"a\nb\n")) == ["[0] a", "[0] b"]


def test_a_closed_pipe_ends_the_job_quietly(workspace):
    job = workspace.start("-np", "2", "yes")
    job.stdout.readline()
    job.stdout.close()
    assert job.wait(PATIENCE) == 128 + signal.SIGPIPE
    assert job.stderr.read() == b""
    assert workspace.processes() == []


def test_a_full_disk_is_named(workspace):
    with open("/dev/full", "wb") as full:
        done = workspace.run("-np", "2", "yes", stdout=full)
    assert last_line(done) == "hvdrun: cannot write the job's output: No space left on device"


def test_ctrl_c_works_while_nobody_reads_the_output(workspace):
    job = workspace.start("-np", "2", workspace.script("meet(); print('x' * 10**7)"))
    workspace.await_meeting(2)
    select.select([job.stdout], [], [], PATIENCE)
    job.send_signal(signal.SIGINT)
    assert job.wait(PATIENCE) == 130
