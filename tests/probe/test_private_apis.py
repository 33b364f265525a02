"""Torch's private names are used in one folder, so that a new release of torch means reading only that."""

import ast
import re
from pathlib import Path

import samebits

PACKAGE = Path(samebits.__file__).parent
PRIVATE = re.compile(r"(torch|dist)(\.\w+)*\._[a-zA-Z]")
# These name what stands in the files of torch.save, which is a format and no API.
FORMATS = ("checkpoint/reading/", "checkpoint/saving/archives.py", "checkpoint/state/values.py")


def private_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.Attribute) and node.attr.startswith("_"):
            names = [ast.unparse(node)]
        else:
            names = [node.value] if isinstance(node, ast.Constant) and isinstance(node.value, str) else []
        yield from filter(PRIVATE.match, names)


def test_each_way_to_name_a_private_api_is_seen():
    source = "import torch._dynamo; from torch.utils import _pytree; torch.cuda._sleep(1); load('torch._C')"
    assert len(list(private_names(source))) == 4
    assert not list(private_names("torch.__version__, torch.Tensor.copy_, self._torch"))


def test_only_torch_private_names_them():
    files = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    texts = {
        name: path.read_text() for name, path in files.items() if not name.startswith(("torch_private/", *FORMATS))
    }
    assert not [(name, found) for name, text in texts.items() if "torch" in text for found in private_names(text)]
