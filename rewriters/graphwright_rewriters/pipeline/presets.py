"""Names that stand for a pipeline."""

from typing import NamedTuple


class Preset(NamedTuple):
    summary: str
    pipeline: str
    options: tuple[tuple[str, str], ...] = ()
    """Each is a pass and an option of it, which the preset takes under the same name."""


# Which variables are frozen and which branches are taken is settled before any weight is scaled.
_FREEZE_AND_FOLD = (
    "repeat(repeat(share_signatures prune inline_functions freeze remove_identities "
    "resolve_branches fold_constants) simplify fold_affine merge_duplicates)"
)
_SIZE_OPTIONS = (("fold_constants", "max_growth"), ("freeze", "max_bytes"))

PRESETS = {
    "training": Preset(
        "The default for graphs. Keeps every effect, and every node that can be fed or fetched.",
        "forward_variable_writes hoist_replicated_writes clone_constants",
    ),
    "inference": Preset(
        "A portable graph of standard ops. Keeps the inputs and outputs, by name, dtype and shape.",
        f"{_FREEZE_AND_FOLD} guard_fusions",
        _SIZE_OPTIONS,
    ),
    "serving": Preset(
        "The quickest start and run on this TensorFlow version's CPU kernels. Keeps the same.",
        f"{_FREEZE_AND_FOLD} repeat(push_scales fold_affine downsample_early fold_transposes "
        "prune) batch_towers fuse_kernels repeat(simplify merge_duplicates remove_identities prune "
        "fold_constants) guard_fusions",
        (("batch_towers", "rows"), *_SIZE_OPTIONS),
    ),
}
