"""Defines the named sets of passes: ONE's O1, and any that the user keeps in `optimization/`."""

import os
import re
from pathlib import Path

from roundel.compat.onecc.configuration import Configuration
from roundel.compat.onecc.keys import Entries
from roundel.errors import OptionError, located

_O1 = """
    common_subexpression_elimination fold_add_v2 fold_cast fold_densify fold_dequantize
    fold_dwconv fold_fully_connected fold_gather fold_mul fold_reshape fold_shape
    fold_sparse_to_dense fold_squeeze forward_reshape_to_unaryop forward_transpose_op
    fuse_activation_function fuse_add_to_fullyconnected_bias fuse_add_with_conv
    fuse_add_with_fully_connected fuse_add_with_tconv fuse_batchnorm_with_conv
    fuse_batchnorm_with_dwconv fuse_batchnorm_with_tconv fuse_gelu fuse_horizontal_fc_layers
    fuse_instnorm fuse_mean_with_mean fuse_mul_to_fullyconnected_weights fuse_mul_with_conv
    fuse_mul_with_div fuse_mul_with_fullyconnected fuse_prelu fuse_rsqrt fuse_slice_with_tconv
    fuse_transpose_with_mean remove_redundant_reshape remove_redundant_transpose
    remove_unnecessary_add remove_unnecessary_cast remove_unnecessary_reshape
    remove_unnecessary_slice remove_unnecessary_split remove_unnecessary_strided_slice
    remove_unnecessary_transpose replace_non_const_fc_with_batch_matmul replace_with_fc_gelu_fc
    resolve_customop_add resolve_customop_batchmatmul resolve_customop_matmul
    resolve_customop_max_pool_with_argmax resolve_customop_splitv
    substitute_expand_dims_to_reshape substitute_pack_to_reshape substitute_padv2_to_pad
    substitute_splitv_to_split substitute_squeeze_to_reshape substitute_strided_slice_to_reshape
    substitute_transpose_to_reshape transform_min_max_to_relu6 transform_min_relu_to_relu6
    transform_sqrt_div_to_rsqrt_mul
"""


def preset(name: str) -> Entries:
    """Returns the `one-optimize` keys that a preset turns on. Its name starts with O."""
    if not re.fullmatch(r"O[\w.+-]{1,100}", name, re.IGNORECASE):
        raise OptionError(f"{name!r:.80} cannot name a preset", remedy="write O and more, as in O1")
    path = Path("optimization", f"O{name[1:]}.cfg")
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises if the path may not be read)
        configuration = Configuration(path)
        with located(path):
            return configuration.section("one-optimize")
    if name[1:] != "1":
        raise OptionError(f"there is no preset {name}", remedy=f"choose O1, or write {path}")
    return dict.fromkeys(_O1.split(), "True")
