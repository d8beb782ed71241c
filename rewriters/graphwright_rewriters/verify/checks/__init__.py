"""Step 5: whether the answers agree, and what a disagreement means."""
