"""The Graph Transform Tool's names for passes that have others here."""

from __future__ import annotations

from graphwright_rewriters.pipeline.grammar import PassSpec, parse_calls

RENAMED = {
    "add_default_attributes": "add_default_attrs(all=true)",
    "fold_batch_norms": "fold_affine",
    "fold_old_batch_norms": "fold_affine",
    "fuse_pad_and_conv": "fuse_convolutions",
    "fuse_resize_and_conv": "fuse_convolutions",
    "fuse_resize_pad_and_conv": "fuse_convolutions",
    "inline_partitionedcall": "inline_functions",
    "merge_duplicate_nodes": "merge_duplicates",
    "remove_device": "set_device",
}
"""Any pipeline may use them. None takes an option."""

OPTION_ADVICE = {"sparsify_gather": " Give a checkpoint with `checkpoint`."}
"""For the tool's arguments that are given in another way here."""

RETIRED = ("quantize_nodes", "freeze_requantization_ranges")
RETIREMENT = (
    "{name} is for TensorFlow's eight-bit kernels, which are no longer worth running. For "
    "eight-bit calculations, convert the model to TFLite: rewrite it with "
    "`output='model.tflite'`, `pipeline='tflite quantize_activations'` and `check.samples`."
)

_MAX_SIZE, _TOOLS_MAX_SIZE = "max_constant_size_in_bytes", 10 << 20


def whole_folding(call: PassSpec, *, clears_shapes: bool) -> list[PassSpec]:
    """All that the tool's `fold_constants` does, of which the pass of that name is one step."""
    limit = {} if "max_growth" in call.arguments else {_MAX_SIZE: [str(_TOOLS_MAX_SIZE)]}
    clearing = parse_calls("remove_attribute(attribute_name=_output_shapes)") * clears_shapes
    tidying = parse_calls("remove_nodes(op=Identity, of_constants=true) prune")
    return [*clearing, *parse_calls("prune"), PassSpec(call.name, limit | call.arguments), *tidying]


def in_tools_form(call: PassSpec) -> PassSpec:
    """The tool's `quantize_weights` wrote a `Dequantize` with no axis, which old runtimes read."""
    defaults = {"per_channel": ["false"], "gather_first": ["false"]}
    return call._replace(arguments=defaults | call.arguments)
