"""Our ops in the Python code that Inductor generates, under any backend that uses Inductor.

`codegen` writes the calls, and `graph_calls` has the classes that the generated code uses.
"""

from ..ops.tracing import COMPILED_OPS
from ..torch_private import extern_calls
from .codegen import write_call

extern_calls.register_writer(COMPILED_OPS, write_call)
