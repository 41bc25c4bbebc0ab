"""What threads gain: measured on two cores, and simulated on more."""
