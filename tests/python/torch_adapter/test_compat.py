"""A rename in torch cannot break the import, because two modules hold all of torch's private names."""

import ast
import re
import sys
from pathlib import Path

import pytest
import torch

import hvdcpp
from support.script import hvdrun, run_script

PACKAGE = Path(hvdcpp.__file__).parent


def private_names_of_torch():
    optimizer = torch.optim.SGD([torch.zeros(1)])
    holders = [torch, torch._C, torch.Tensor, torch.UntypedStorage, torch.nn.Module(), optimizer]
    return {name for holder in holders for name in dir(holder) if re.match("_[a-zA-Z]", name)}


def private_uses(path, private):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and node.attr in private and ast.unparse(node.value) != "self":
            yield ast.unparse(node)
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            imported = [".".join(filter(None, [getattr(node, "module", ""), a.name])) for a in node.names]
            yield from (name for name in imported if name.startswith("torch.") and "._" in name)


def test_only_compat_uses_private_names_of_torch():
    private = private_names_of_torch()
    # The backend implements private interfaces of torch, so all but its registration is imported late.
    backend = PACKAGE / "torch" / "_distributed"
    paths = {*PACKAGE.rglob("*.py")} - {*backend.rglob("*.py")} | {backend / "__init__.py"}
    # Some of TensorFlow's private names are spelled like torch's.
    paths -= {*(PACKAGE / "tensorflow").rglob("*.py")}
    uses = {
        str(path.relative_to(PACKAGE)): found for path in paths if (found := [*private_uses(path, private)])
    }
    assert set(uses) <= {"torch/_compat.py", "torch/_compile/_compat.py"}, uses
    assert "torch/_compat.py" in uses


def import_while_the_names_are_missing():
    names = "_from_dlpack _increment_version _storage_Use_Count _storage_address _current_autograd_node"
    hidden = {name: vars(torch._C).pop(name) for name in names.split() if hasattr(torch._C, name)}
    dispatch = sys.modules["torch.utils._python_dispatch"]
    sys.modules[dispatch.__name__] = None
    import hvdcpp.torch as hvd

    # After a real rename, torch's own code would still work.
    vars(torch._C).update(hidden)
    sys.modules[dispatch.__name__] = dispatch
    assert "hvdcpp.torch._distributed.creator" not in sys.modules
    hvd.init()
    assert hvd.allgather(hvd.allreduce_(torch.ones(1), op=hvd.Sum)).tolist() == [2, 2]
    weight = torch.ones(1, requires_grad=True)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight]))
    with pytest.raises(RuntimeError, match=r"hvdcpp needs torch\._C\._current_autograd_node.*Upgrade"):
        weight.sum().backward()
    del optimizer


def test_without_them_collectives_work_and_training_says_what_is_missing():
    assert run_script(hvdrun(2), import_while_the_names_are_missing).exit_code == 0
