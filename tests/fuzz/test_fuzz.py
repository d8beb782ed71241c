from tests.fuzz.cases import LOOP_PASSES, X86
from tests.fuzz.trials import try_seeds


def test_random_graphs_keep_their_answers():
    counts, faults = try_seeds(range(83))
    assert not faults
    kinds = ("Switch and Merge", "If and While", "reference variables", "resource variables")
    kinds += ("shared weights", "unknown sizes", "training steps", "damage")
    assert all(counts[f"graphs with {kind}"] >= 3 for kind in kinds)
    kinds = ("scans", "invariants", "masks", "maps", "caches", "early exits", "nested loops")
    kinds += ("no iteration", "one iteration")
    assert [kind for kind in kinds if not counts[f"graphs with {kind}"]] == []
    assert counts["graphs changed"] > 35
    assert counts["runs compared on an empty input"] > 35
    fired = ("fuse_updates", "fuse_batch_norms", "merge_reads", "compile_with_xla")
    fired += ("quantize_weights", "round_weights", *["use_onednn"] * bool(X86))
    fired += tuple(name for name in LOOP_PASSES if X86 or name != "pin_loops")
    assert [name for name in fired if not counts[f"results compared after {name}"]] == []
    assert counts["runs compared under LiteRT"] >= 2
