"""The allowlist for anonymizing: what is known to be a graph's structure, and not its data."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from graphwright_rewriters.graph import Graph, Node
from graphwright_rewriters.graph.values import Array, constant_of
from graphwright_rewriters.graph.walk import reach


def _words(*texts: str) -> frozenset[str]:
    return frozenset(word for text in texts for word in text.split())


MARKS = _words(
    """_output_shapes _input_shapes _handle_dtypes _handle_shapes _noinline _nospecialize
    _lower_using_switch_merge _read_only_resource_inputs _disable_call_shape_inference
    _grappler_do_not_remove _XlaMustCompile _XlaCompile _tpu_replicate _replication_info"""
)
"""The attributes that may stay though no op declares them. A key can be a secret too."""

# The kernels take only words of their own for these, which their ops' definitions do not list.
_MODES = """activation_mode bad_indices_policy compression_type data_format dct_method deterministic
    dimension_numbers dst_format encoding fill_mode fused_ops input_encoding input_order
    interpolation kernel_type noise op_names padding row_partition_types set_operation
    src_format"""
_GEOMETRY = """N OUTPUT_RAGGED_RANK PARAMS_RAGGED_RANK RAGGED_RANK axis batch_dim batch_dims
    begin_mask block_size channels concat_dim depth_radius desired_channels dilations ellipsis_mask
    end_mask explicit_paddings groups index input_ragged_rank k ksize ksizes new_axis_mask
    ngram_widths num num_bits num_buckets num_elements num_partitions output_ragged_rank
    padding_list parallel_iterations rates seq_dim shrink_axis_mask squeeze_dims stride strides
    window_size _read_only_resource_inputs"""
# An equation and a template have been rewritten by the time that this is asked.
_STRUCTURAL_ATTRS = _words(_MODES, _GEOMETRY, "equation template placeholder")
_SIZE_ARGUMENTS = _words(
    """axis begin block_shape concat_dim crops depth dim dimension dims element_shape end
    filter_sizes input_sizes k ksize max_num_elements multiples num_elements num_segments paddings
    perm reduction_indices shape size size_splits split_dim strides"""
)
_SIZE_ARITHMETIC = ("Identity", "Pack", "ConcatV2", "Cast", "Mul", "AddV2", "Sub", "FloorDiv")
_MOST_SIZES = 16
_COMMON_NUMBERS = np.array(
    [
        *range(17),
        *(2.0**power for power in range(-8, 17)),
        *(10.0**power for power in range(-12, 10)),
        *(255, 127.5, 1 / 255, 1 / 6, 0.2, 0.044715, math.inf, math.pi, math.log(2)),
        *(math.sqrt(2), math.sqrt(0.5), math.sqrt(2 / math.pi)),
    ]
)


def is_structural_attr(op: str, key: str, value: Any) -> bool:
    """For one that holds text, numbers or tensors. Types, shapes and flags always are."""
    definition = op_def_registry.get(op)
    for attr in definition.attr if definition else ():
        if attr.name == key:
            words = attr.allowed_values.list.s
            lists = [*definition.input_arg, *definition.output_arg]
            return (
                key in _STRUCTURAL_ATTRS
                or (attr.HasField("default_value") and value == attr.default_value)
                or (bool(words) and {value.s, *value.list.s} - {b""} <= set(words))
                or any(argument.number_attr == key for argument in lists)
            )
    return key in MARKS and key in _STRUCTURAL_ATTRS


def size_constants(graph: Graph) -> set[tuple[str, str]]:
    """The function and name of each constant that is read only as a shape, an axis or the like."""
    return {
        (node.scope.name, node.name)
        for node in graph.with_op("Const")
        if constant_of(node).dtype in (tf.int32, tf.int64)
        and (constant_of(node).elements or 0) <= _MOST_SIZES
        and _only_gives_sizes(node)
    }


def _only_gives_sizes(constant: Node) -> bool:
    def data_readers(node: Node) -> list[Node]:
        return [user for user, slot in node.uses if not _takes_size(user, slot)]

    nodes = reach([constant], data_readers)
    return all(node.uses and (node is constant or node.op in _SIZE_ARITHMETIC) for node in nodes)


def _takes_size(node: Node, slot: int) -> bool:
    if node.op == "ConcatV2":
        return slot == len(node.inputs) - 1
    definition = op_def_registry.get(node.op)
    arguments = definition.input_arg[: slot + 1] if definition else []
    is_told = len(arguments) > slot and not any(
        a.number_attr or a.type_list_attr for a in arguments
    )
    return is_told and arguments[slot].name in _SIZE_ARGUMENTS


def is_trivial(value: Array) -> bool:
    """Whether it is empty, or all 0, 1 or -1."""
    plain: tuple[Any, ...] = (b"",) if value.dtype.kind == "O" else (0, 1, -1)
    return any((numbers_of(value) == element).all() for element in plain)


def is_common(value: Array) -> bool:
    """Whether it repeats one value that is in everybody's graphs, such as 0.5, 1e-5 or a comma."""
    elements = numbers_of(value).ravel()
    if not (elements == elements[0]).all():
        return False
    if value.dtype.kind == "O":
        return len(elements[0]) == 1 and not elements[0].isalnum()
    return bool(np.isclose(abs(complex(elements[0])), _COMMON_NUMBERS, rtol=2e-7, atol=0).any())


def numbers_of(value: Array) -> Array:
    """A quantized array is one of records."""
    return value.view(value.dtype[0]) if value.dtype.names else value
