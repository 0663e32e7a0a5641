"""Our implementation of CAPG-GAN (Hu, Wu, Yu, He and Sun, CVPR 2018)."""
