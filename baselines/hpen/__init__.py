"""Our implementation of HPEN (Zhu, Lei, Yan, Yi and Li, CVPR 2015)."""
