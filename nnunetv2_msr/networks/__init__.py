"""The networks, as plain PyTorch modules for 2D and 3D, and their presets."""
