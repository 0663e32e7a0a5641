"""FF-GAN (Yin, Yu, Sohn, Liu and Chandraker, ICCV 2017), reconstructed from its abstract with layers of our own."""
