"""The modules by which the compiler is recognised, since importing it takes a second."""

import sys

# By the beginnings of their names.
COMPILING_MODULES = ("torch._dynamo.convert_frame", "torch._inductor.compile_fx")


def is_dynamo_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def has_inductor_read_its_settings() -> bool:
    return "torch._inductor.config" in sys.modules
