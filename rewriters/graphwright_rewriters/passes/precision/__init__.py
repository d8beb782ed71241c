"""Computing in bfloat16 or int8, on the kernels that `use_onednn` names."""
