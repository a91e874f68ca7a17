"""The stages that a prologue or an epilogue is made of.

They run in order on each element's `value`, in fp32 (fp64 for fp64). Gradient stages also have a
second value, `aux`. A vector is (channels,) or (images, channels), in any floating-point dtype.

`Stage` is the only representation above the kernels. Its operands are tensors in a call, nodes in
a graph, indices in a program text, `Buffer`s in a problem, and views in a plan.
"""

# ruff: noqa: F401

from .elementwise import (
    MATRIX_PARTS,
    activate,
    add,
    add_product,
    add_vector,
    load_aux,
    mul,
    mul_activation_grad,
    mul_vector,
    normalize,
    normalize_grad,
    round_to,
    store,
    sum_matrix_parts,
)
from .expression import evaluate
from .pooling import Window, max_pool, unpool
from .reductions import (
    reduce_mean,
    reduce_moments,
    reduce_norm_sums,
    reduce_sum,
    update_running_statistics,
)
from .resampling import (
    PADDING_MODES,
    normalize_resampling,
    pad,
    sum_pool,
    transpose_resampling,
    upsample,
)
from .spec import (
    can_concatenate,
    can_run_in_conv,
    check_conv_stages,
    check_operands,
    count_results,
    get_spec,
    has_implicit_store,
    infer_results,
    infer_shape,
    run_stages,
)
