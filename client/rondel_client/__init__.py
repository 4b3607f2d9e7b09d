"""Every operation on runs, once. `Service` is the way in, and front ends only translate."""
