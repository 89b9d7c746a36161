"""From a scan's voxels to a network's input: orientation, spacing, intensity checks and resampling."""
