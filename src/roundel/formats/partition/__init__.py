"""Reads and writes the files of partitioning: the `.part` table, parts and connection files."""
