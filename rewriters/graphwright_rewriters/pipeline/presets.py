"""Names that stand for a pipeline."""

from typing import NamedTuple


class Preset(NamedTuple):
    summary: str
    pipeline: str
    options: tuple[tuple[str, str], ...] = ()
    """Each is a pass and an option of it, which the preset takes under the same name."""
    doubtful: tuple[str, ...] = ()
    """The passes that make some models slower, which its option `without` leaves out."""


_TRAINING = "forward_variable_writes hoist_replicated_writes clone_constants"
_SHARE = "merge_reads merge_duplicates"
# Which variables are frozen and which branches are taken is settled before any weight is scaled.
_FREEZE_AND_FOLD = (
    "repeat(repeat(share_signatures prune {inline} freeze remove_identities "
    "resolve_branches fold_constants) {loops} simplify fold_affine merge_duplicates)"
)
_TIDY = "repeat(simplify merge_duplicates remove_identities prune fold_constants)"
_FINISH = "store_weights add_default_attrs guard_fusions"
_INLINE_ALL = "inline_functions(for_converters=false)"
_SHORTEN = "shorten_norms repeat(push_scales fold_affine downsample_early fold_transposes prune)"
_OPEN_LOOPS = "upgrade_loops simplify_loops"
_DOUBTFUL = ("downsample_early", "fold_transposes", "batch_towers", "join_projections")
_DOUBTFUL_IN_LOOPS = ("fuse_cells", "batch_across_time", "pin_loops", "compile_loops")
_FREEZING_OPTIONS = (
    ("fold_constants", "max_growth"),
    ("freeze", "max_bytes"),
    ("store_weights", "keep_constants"),
    ("guard_fusions", "drop_nan"),
)

PRESETS = {
    "training": Preset(
        "The default for graphs. Keeps every effect, and every node that can be fed or fetched.",
        _TRAINING,
    ),
    "train_step": Preset(
        "The default for a traced step. Keeps its results, and its variables' final values.",
        f"{_SHARE} fuse_batch_norms fuse_updates prune {_SHARE} avoid_table_copies {_TRAINING}",
        (
            ("fuse_batch_norms", "min_elements"),
            ("fuse_batch_norms", "for_cpu"),
            ("fuse_updates", "for_cpu"),
        ),
    ),
    "inference": Preset(
        "A portable graph of standard ops. Keeps the inputs and outputs, by name, dtype and shape.",
        f"{_FREEZE_AND_FOLD.format(inline='inline_functions', loops='')} decompose_ops {_FINISH}",
        _FREEZING_OPTIONS,
    ),
    "serving": Preset(
        "The quickest start and run on TensorFlow's CPU kernels, from 2.13 on. Keeps the same.",
        f"{_FREEZE_AND_FOLD.format(inline=_INLINE_ALL, loops=_OPEN_LOOPS)} {_SHORTEN} "
        "fuse_cells prune repeat(batch_across_time simplify_loops remove_identities prune) "
        f"batch_towers forward_nans fuse_kernels {_TIDY} join_projections expose_gelu "
        f"share_sizes {_TIDY} push_slices "
        f"repeat({_TIDY} simplify_loops) update_in_place use_onednn hoist_invariants "
        f"pin_loops prune unroll_loops(keep_start=true) compile_loops prune {_FINISH}",
        (("batch_towers", "rows"), ("use_onednn", "input_elements"), *_FREEZING_OPTIONS),
        (*_DOUBTFUL, "fuse_kernels", "expose_gelu", "use_onednn", *_DOUBTFUL_IN_LOOPS),
    ),
    "tflite": Preset(
        "The default for a .tflite output: `serving` in ops that LiteRT has built in.",
        f"repeat(share_signatures prune {_INLINE_ALL} freeze) widen_floats "
        f"{_FREEZE_AND_FOLD.format(inline=_INLINE_ALL, loops='')} {_SHORTEN} batch_towers "
        f"{_TIDY} join_projections share_sizes {_TIDY} upgrade_loops replace_lists {_INLINE_ALL} "
        f"{_TIDY} store_weights",
        (("batch_towers", "rows"),),
        _DOUBTFUL,
    ),
}
