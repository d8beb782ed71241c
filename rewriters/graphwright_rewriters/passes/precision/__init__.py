"""Lower precision: computing in bfloat16 or int8, which trades accuracy for speed."""
