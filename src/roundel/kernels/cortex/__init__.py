"""int8 layers for Cortex-M. The kernel language walks the images, and assembly does the sums."""
