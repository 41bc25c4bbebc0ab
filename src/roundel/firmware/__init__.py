"""Exports a compiled model as standalone C, and verifies that C on QEMU's boards or the host.

Start at `generate` in `code.py`. It builds an `ExportPlan`, from which the header, the source, the
weights blob and the example are all printed.
"""
