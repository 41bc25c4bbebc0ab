"""Compiles a graph to a `Program`: generated kernels, the calls to them, and their buffers.

Start at `pipeline` (for sessions) or `static_program` (for export). The stages are operator fusion
(`patterns`, `fusion`), lowering to kernels (`lower`), row-wise fusion (`schedule`), liveness
analysis and arena planning (`memory`), and code generation (`build_program`, `entry`).

Nothing is imported here, so that a cached program loads without the compiler proper.
"""
