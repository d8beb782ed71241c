from tests.fuzz.trying import try_seeds


def test_random_graphs_keep_their_answers():
    counts, faults = try_seeds(range(50))
    assert not faults
    kinds = ("Switch and Merge", "If and While", "reference variables", "resource variables")
    kinds += ("shared weights", "unknown sizes", "training steps", "damage")
    assert all(counts[f"graphs with {kind}"] >= 3 for kind in kinds)
    assert counts["graphs changed"] > 35
    assert counts["runs compared on an empty input"] > 35
