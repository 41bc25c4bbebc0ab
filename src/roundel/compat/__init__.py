"""ONE's own interfaces, as a thin layer over Roundel's."""
