"""`hvdrun --as-torchrun`: the variables, the store's port, restarts and the start-up hook."""

import collections
import os
import socket
import sys

import pytest

import hvdcpp
from launcher.harness import last_line, sorted_lines
from support import mpi


def variables_by_rank(done):
    ranks = collections.defaultdict(dict)
    for line in sorted_lines(done):
        tag, _, assignment = line.partition(" ")
        name, _, value = assignment.partition("=")
        ranks[tag][name] = value
    return list(ranks.values())


def test_the_flag_adds_the_variables_of_torchrun_and_nothing_else(workspace):
    plain = variables_by_rank(workspace.run("-np", "2", "env"))[1]
    first, second = variables_by_rank(workspace.run("--as-torchrun", "--real-gloo", "-np", "2", "env"))
    assert {name: value for name, value in second.items() if name not in plain} == {
        **dict.fromkeys(["RANK", "LOCAL_RANK", "ROLE_RANK", "GROUP_WORLD_SIZE"], "1"),
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"], "2"),
        **dict.fromkeys(["GROUP_RANK", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"], "0"),
        **{name: first[name] for name in ("MASTER_PORT", "TORCHELASTIC_RUN_ID")},
        "MASTER_ADDR": "127.0.0.1",
        "ROLE_NAME": "default",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
    }
    assert second.get("PYTHONPATH") == plain.get("PYTHONPATH") == os.environ.get("PYTHONPATH")


def test_flags_override_what_is_inherited_and_a_taken_port_is_refused(workspace):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
        flags = [
            "--as-torchrun",
            "--master_port",
            port,
            "--master-addr=localhost",
            "--rdzv-id=a b",
            "--role=r",
        ]
        refused = workspace.run(*flags, "env")
    assert refused.returncode == 1
    assert f"port {port}: Address already in use; name another with --master-port" in last_line(refused)
    stale = dict.fromkeys(["MASTER_PORT", "RANK", "TORCHELASTIC_USE_AGENT_STORE"], "7")
    (variables,) = variables_by_rank(workspace.run(*flags, "env", env={**os.environ, **stale}))
    names = [*stale, "MASTER_ADDR", "TORCHELASTIC_RUN_ID", "ROLE_NAME"]
    assert [variables[name] for name in names] == [port, "0", "False", "localhost", "a b", "r"]


def test_no_python_leaves_a_script_to_its_first_line(workspace):
    script = workspace.directory / "wrapper.py"
    script.write_text("#!/bin/sh\necho $RANK\n")
    script.chmod(0o755)
    assert sorted_lines(workspace.run("--as-torchrun", "--no_python", "./wrapper.py")) == ["[0] 0"]


@pytest.mark.parametrize(("limit", "exit_code"), [(1, 3), (7, 0)])
def test_max_restarts_needs_no_commits(workspace, limit, exit_code):
    command = (
        "echo $TORCHELASTIC_RESTART_COUNT $TORCHELASTIC_MAX_RESTARTS $TORCHELASTIC_RUN_ID $HOROVOD_ELASTIC"
    )
    command += "; [ $TORCHELASTIC_RESTART_COUNT = 7 ] || exit 3"
    done = workspace.run("--as-torchrun", f"--max-restarts={limit}", "sh", "-c", command)
    lines = [line.split()[1:] for line in done.stdout.splitlines()]
    assert lines == [[str(count), str(limit), lines[0][2]] for count in range(limit + 1)]
    assert done.returncode == exit_code
    assert ("used up its restarts (--max-restarts 1)" in done.stderr) == bool(exit_code)


@pytest.mark.root
@pytest.mark.parametrize(("kind", "hosts"), [("openmpi", ["host2", "host1"]), ("mpich", ["host1", "host2"])])
def test_all_hosts_reach_the_port_of_rank_0(workspace, kind, hosts):
    script = workspace.script("""
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        if rank == 0:
            server = socket.create_server(address)
        meet()
        if rank == 0:
            for _ in range(3):
                server.accept()
        else:
            socket.create_connection(address)
        names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE MASTER_ADDR"
        print(*map(os.environ.get, names.split()), "_as_torchrun" in os.environ["PYTHONPATH"])
    """)
    flags = ["--as-torchrun", "--nnodes=2", "--nproc-per-node=2", "-H", ",".join(hosts)]
    done = workspace.run(*flags, script, prefix=[mpi.WITH_HOSTS, "2", "--"], env=mpi.environment(kind))
    address = f"10.77.0.{hosts[0][-1]}"
    assert sorted_lines(done) == [f"[{r}] {r} 4 {r % 2} 2 {r // 2} 2 {address} True" for r in range(4)]


def test_the_hook_imports_nothing_early_and_runs_the_users_sitecustomize(workspace):
    site = workspace.directory / "site"
    site.mkdir()
    (site / "sitecustomize.py").write_text("print('the hook of the user')")
    script = workspace.script("""
        import sitecustomize
        print(sitecustomize.__file__, {"torch", "hvdcpp"} & set(sys.modules), "_as_torchrun" in str(sys.path))
    """)
    done = workspace.run("--as-torchrun", "-x", f"PYTHONPATH={site}", script)
    assert done.stdout == f"[0] the hook of the user\n[0] {site}/sitecustomize.py set() False\n"
    assert done.stderr == ""


def test_a_python_without_hvdcpp_says_that_it_keeps_gloo(workspace):
    (workspace.directory / "torch.py").touch()
    program = "import sys; sys.modules['hvdcpp'] = None; import torch; print(type(torch.__loader__).__name__)"
    done = workspace.run("--as-torchrun", sys.executable, "-c", program)
    assert sorted_lines(done) == ["[0] SourceFileLoader"]
    assert "cannot import hvdcpp" in done.stderr


def test_ranks_that_lose_the_hook_get_a_notice(workspace):
    done = workspace.run("--as-torchrun", "-np", "2", sys.executable, "-E", "-c", "")
    assert done.returncode == 0
    assert "has not run the start-up hook" in last_line(done)


_USES_GLOO = """
    import torch.distributed as dist
    import torch

    is_ours = "hvdcpp.torch._distributed.serve_gloo" in sys.modules
    for backend in ("gloo", None)[: 1 + is_ours]:
        dist.init_process_group(backend)
        total = torch.tensor([dist.get_rank() + 1])
        dist.all_reduce(total)
        is_running = is_ours and sys.modules["hvdcpp.torch._distributed.start"].current_world() is not None
        print(int(total), is_running)
        time.sleep(0.1 if rank == 0 else 0)  # Rank 1 comes back while the first store is still open.
        dist.destroy_process_group()
"""


def test_hvdcpp_serves_gloo_behind_a_shell_whichever_is_imported_first(workspace):
    workspace.script("\n    if rank == 1: import hvdcpp.torch" + _USES_GLOO)
    done = workspace.run("--as-torchrun", "-np", "2", "sh", "-c", '"$0" -m rank; true', sys.executable)
    assert sorted_lines(done) == ["[0] 3 True"] * 2 + ["[1] 3 True"] * 2, done.stderr
    assert "hvdrun:" not in done.stderr


@pytest.mark.root
def test_the_real_gloo_runs_across_hosts(workspace):
    flags = ["--as-torchrun", "--real-gloo", "-H", "host2,host1", "--network-interface", "eth0"]
    prefix = [mpi.WITH_HOSTS, "2", "--"]
    done = workspace.run(*flags, workspace.script(_USES_GLOO), prefix=prefix, env=mpi.environment("mpich"))
    assert sorted_lines(done) == ["[0] 3 False", "[1] 3 False"]


def test_a_function_runs_as_under_torchrun():
    assert hvdcpp.run(lambda: os.environ["RANK"], np=2, as_torchrun=True) == ["0", "1"]
