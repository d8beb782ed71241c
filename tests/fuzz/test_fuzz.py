from tests.fuzz.cases import X86
from tests.fuzz.trials import try_seeds


def test_random_graphs_keep_their_answers():
    counts, faults = try_seeds(range(70))
    assert not faults
    kinds = ("Switch and Merge", "If and While", "reference variables", "resource variables")
    kinds += ("shared weights", "unknown sizes", "training steps", "damage")
    assert all(counts[f"graphs with {kind}"] >= 3 for kind in kinds)
    assert counts["graphs changed"] > 35
    assert counts["runs compared on an empty input"] > 35
    fired = ("fuse_updates", "fuse_batch_norms", "merge_reads", "compile_with_xla")
    fired += ("quantize_weights", "round_weights", *["use_onednn"] * bool(X86))
    assert [name for name in fired if not counts[f"results compared after {name}"]] == []
    assert counts["runs compared under LiteRT"] >= 2
