"""Our implementation of DR-GAN (Tran, Yin and Liu, CVPR 2017)."""
