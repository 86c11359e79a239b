"""A matmul in a Triton kernel that the learner wrote."""
