"""Provides Samsung ONE's own interfaces, `onecc` and `onert`, as thin layers over Roundel's."""
