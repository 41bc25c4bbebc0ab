"""Plans memory: which buffer holds each tensor, when it is live, and where it is in the arena.

- `buffer_assignment` lets tensors alias one buffer, and chooses each buffer's layout.
- `slices` stores tensors as parts of others, so that concatenating and slicing copy nothing.
- `in_place` lets updates and loop-carried values overwrite dead buffers (copy coalescing).
- `liveness` is the liveness analysis, which gives each buffer its live range.
- `greedy` is the arena planner for sessions. It is quick, since it runs for each input shape.
- `arena` is the arena planner for export. It uses the tighter, backtracking `search`.
- `node_order` reorders nodes to lower the peak of live memory.
- `loop_sinking` moves a recurrent layer's input projection into its loop, which saves RAM.
- `allocation` gets the aligned memory itself.
"""
