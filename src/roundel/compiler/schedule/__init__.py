"""Schedules row-wise fusion: layers run alternately, a band of rows each, through line buffers.

Both uses of it, for the cache and for RAM, rest on one analysis:

- `row_analysis` finds the steps that can run by rows, and which rows each needs of its producer.
- `line_buffers` describes a `Chain` of such steps, and sizes the line buffers between them.

Two cost functions choose the chains, and each has an emitter:

- `cache_fusion` fuses where an intermediate tensor would not stay in cache. `emit_kernel` makes
  the chain one kernel, which threads can start at any row.
- `ram_budget` finds the fastest schedule within a microcontroller's RAM. `emit_bands` makes the
  chain a loop of calls, so that layers still share their code.
"""
