"""Declares control flow (IF, WHILE, CALL) and resource variables."""
