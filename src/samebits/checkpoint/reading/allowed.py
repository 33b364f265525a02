"""The types that a checkpoint may hold. None is imported: what is listed here is known to be plain data."""

from __future__ import annotations

import re

from ...model.errors import PickledObjectError

# Of Python and NumPy. A Checkpointer saves these too, so what it has saved can be compared.
PLAIN_DATA = r"""
      builtins\.(dict|list|tuple|set|frozenset|int|float|complex|bool|str|bytes|bytearray|range|slice)
    | collections\.(OrderedDict|defaultdict|Counter|deque) | _codecs\.encode | _io\.BytesIO | array\._?array\w*
    | argparse\.Namespace | types\.SimpleNamespace | random\.Random | uuid\.UUID | decimal\.Decimal
    | fractions\.Fraction | datetime\.(date|time|datetime|timedelta|timezone)
    | pathlib\.(_local\.)?(Pure)?(Posix|Windows)?Path
    | numpy\.(ndarray|dtype|float\d+|u?int\d+|bool_?)
    | numpy\._?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer)
    | numpy\.random\.(_pickle\.__\w+_ctor|bit_generator\.(SeedSequence|__pyx_unpickle_SeedSequence))
"""
_DATA = re.compile(
    PLAIN_DATA
    + r"""
    | builtins\.getattr
    | numpy\.random\._(mt19937|pcg64|philox|sfc64)\.\w+

    | torch\.(Size|device|serialization\._get_layout|torch_version\.TorchVersion|_C\.Generator)
    | torch\.(_tensor\._rebuild_from_type_v2|storage\._load_from_bytes|nn\.parameter\.Uninitialized(Parameter|Buffer))
    | torch\._utils\._rebuild_(tensor(_v[23])?|parameter(_with_state)?|sparse_tensor|qtensor)
    | torch\._utils\._rebuild_(meta_tensor_no_storage|wrapper_subclass|device_tensor_from_(cpu_tensor|numpy))
    | torch\.distributed\.(device_mesh|_mesh_layout)\.\w+
    | torch\.distributed\._?tensor\.(placement_types|_dtensor_spec)\.\w+
    | torch\.distributed\.checkpoint\.(metadata\.\w+|filesystem\._StorageInfo)

    | (lightning(\.fabric|\.pytorch|_fabric)|pytorch_lightning)\.utilities\.(data|parsing)\.AttributeDict
    | (lightning\.pytorch|pytorch_lightning)\.trainer\.states\.\w+
    | transformers\.(training_args(_seq2seq)?|trainer_utils|debug_utils)\.[A-Z]\w+
    | transformers\.(trainer_pt_utils|integrations\.deepspeed|generation\.configuration_utils)\.\w+Config
    | accelerate\.(state\.PartialState|utils\.(dataclasses|deepspeed)\.[A-Z]\w+|parallelism_config\.ParallelismConfig)
    | easydict\.EasyDict | trl\.trainer\.\w+_config\.\w+
    | omegaconf\.(dictconfig\.DictConfig|listconfig\.ListConfig|nodes\.\w+Node|base\.(Container)?Metadata)
    """,
    re.VERBOSE,
)
# Dtypes and kinds of storage are such names, and so is a hyperparameter like `activation=nn.ReLU`.
_ONLY_NAMED = re.compile(r"torch\.[\w.]+|typing\.\w+")


def require_allowed(name: str, is_called: bool) -> None:
    if _DATA.fullmatch(name) or (not is_called and _ONLY_NAMED.fullmatch(name)):
        return
    raise refusal(name)


def refusal(name: str) -> PickledObjectError:
    return PickledObjectError(
        f"it holds a pickled {ascii(name[:200])[1:-1]}, which is not plain data, and loading that could run code. "
        "Nothing from the file was run. Save state_dict()s and plain values instead of objects"
    )
