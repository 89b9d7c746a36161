"""The planners, and the resolution of nnU-Net's plans into a network, a batch size and a recipe."""
