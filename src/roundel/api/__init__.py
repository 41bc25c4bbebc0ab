"""The public names, which `roundel` itself gives out. `docs/api.md` lists them."""
