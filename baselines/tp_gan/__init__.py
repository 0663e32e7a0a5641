"""Our implementation of TP-GAN (Huang, Zhang, Li and He, ICCV 2017)."""
