"""Programs as C, and the boards that check them."""
