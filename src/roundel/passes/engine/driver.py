"""Applies rewrites to one graph until none applies: a greedy worklist driver.

The driver takes nodes in file order, and puts the neighbours of each change back on the worklist.
When that is empty it runs the sweeps, which see the whole graph, and starts again until nothing
changes. The order is deterministic, which lets `--verify` bisect it.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count

import numpy as np

from roundel.errors import OptionError
from roundel.ir import Node, Tensor
from roundel.ops import Operator
from roundel.passes.engine.editor import Editor, has_known_meaning
from roundel.passes.engine.intermediates import new_intermediates
from roundel.passes.engine.registry import Effect, Replacement, Rewrite, Rule, Sweep
from roundel.passes.engine.rewrite_builder import DeclinedError

#: Rules that undo each other are stopped after this many rewrites for each node.
_MAX_REWRITES_PER_NODE = 200


@dataclass
class Log:
    """Records the rewrites of one run, and may limit or observe them."""

    #: The pass behind each rewrite, in order.
    applied: list[str] = field(default_factory=list)
    #: If given, gathers the last reason why each pass declined each node.
    declined: dict[tuple[str, str], str] | None = None
    #: If given, no more rewrites than this are made.
    limit: int | None = None
    #: Called after each rewrite.
    after_each: Callable[[Editor], None] | None = None
    #: If given, gathers the names of the tensors whose values the original graph need not have.
    intermediates: set[str] | None = None
    #: For those of them that took over a constant factor: the original's name, and the factor.
    rescaled: dict[str, tuple[str, float]] = field(default_factory=dict)

    @property
    def is_full(self) -> bool:
        return self.limit is not None and len(self.applied) >= self.limit


class Driver:
    """Runs a set of rewrites, each given with the pass name to report it under."""

    def __init__(self, rewrites: Mapping[Rewrite, str], log: Log) -> None:
        self.names, self.log = rewrites, log
        self.sweeps = [rewrite for rewrite in rewrites if isinstance(rewrite, Sweep)]
        self._rules: dict[type[Operator], list[Rule]] = {}
        self.max_rewrites = 0

    def rules_for(self, kind: type[Operator]) -> list[Rule]:
        if kind not in self._rules:
            rules = (rewrite for rewrite in self.names if isinstance(rewrite, Rule))
            self._rules[kind] = [rule for rule in rules if issubclass(kind, rule.roots)]
        return self._rules[kind]

    # Weights may be NaN or infinite. A rule that cares checks what it has computed.
    @np.errstate(all="ignore")
    def run_to_fixed_point(self, editor: Editor) -> None:
        """Rewrites until nothing changes. Full rounds find deep matches the worklist missed."""
        log = self.log
        self.max_rewrites = len(log.applied) + _MAX_REWRITES_PER_NODE * (len(editor.nodes()) + 50)
        self._sweep(editor, first=True)
        while not log.is_full:
            before = len(log.applied)
            self._run_worklist(editor, editor.nodes())
            self._sweep(editor, first=False)
            if len(log.applied) == before:
                break

    def _sweep(self, editor: Editor, *, first: bool) -> None:
        for rewrite in self.sweeps:
            if rewrite.comes_first == first:
                for replacements in rewrite.function(editor):
                    self._attempt(editor, rewrite, None, replacements)

    def _run_worklist(self, editor: Editor, nodes: Iterable[Node]) -> None:
        heap: list[tuple[tuple[int, int], int, Node]] = []
        queued: set[Node] = set()
        tiebreak = count()
        while not self.log.is_full:
            for node in nodes:
                if node in editor and node not in queued:
                    queued.add(node)
                    heappush(heap, (editor.place(node), next(tiebreak), node))
            if not heap:
                return
            *_, node = heappop(heap)
            queued.remove(node)
            editor.touched.clear()
            if node in editor and (operator := editor.operator(node)):
                self._try_rules(editor, operator)
            outputs = (
                t for changed in editor.touched if changed in editor for t in changed.outputs
            )
            nodes = [
                *editor.touched,
                *(consumer for t in outputs for consumer in editor.consumers(t)),
            ]

    def _try_rules(self, editor: Editor, operator: Operator) -> None:
        known = editor.is_decided(operator.node) and has_known_meaning(operator)
        for rule in self.rules_for(type(operator)):
            if not (known or rule.any_shape):
                continue
            with editor.rewriting(may_change_rounding=rule.effect > Effect.SAME):
                if editor.operator(operator.node) and self._attempt(editor, rule, operator, {}):
                    return

    def _attempt(
        self, editor: Editor, rewrite: Rewrite, root: Operator | None, result: Replacement
    ) -> bool:
        log, name = self.log, self.names[rewrite]
        if log.is_full:
            return False
        try:
            if root is None:
                editor.touched.clear()
                editor.rescaled.clear()
            else:
                editor.begin(root.node)
                result = rewrite.function(root, editor)
            if not isinstance(result, Mapping):
                assert root is not None
                results = [result] if isinstance(result, Tensor) else result
                result = dict(zip(root.outputs, results, strict=True))
            editor.commit(result)
        except DeclinedError as reason:
            if log.declined is not None and root is not None:
                log.declined[name, str(root.node)] = str(reason)
            return False
        log.applied.append(name)
        if log.intermediates is not None:
            log.intermediates |= new_intermediates(editor.builder.nodes, result, log.intermediates)
        while editor.rescaled:
            new, old, factor = editor.rescaled.pop()
            source, earlier = log.rescaled.get(old.name, (old.name, 1.0))
            log.rescaled[new.name] = source, earlier * factor
        if log.after_each:
            log.after_each(editor)
        if len(log.applied) > self.max_rewrites:
            cycling = " and ".join(Counter(log.applied[-100:]))
            raise OptionError(f"the passes {cycling} undo each other", remedy="leave one out")
        return True
