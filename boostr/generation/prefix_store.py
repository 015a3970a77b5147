"""Keeps what earlier requests read and wrote, so that a new one reads only what differs.

The sequences form a tree. A node holds a run of tokens with their keys, and snapshots of the state
that cannot be cut by token. A child branches off anywhere in its parent, so nothing is held twice.
"""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

from boostr.data.encoding import shared_length
from boostr.models import Cache
from boostr.models.segments import Segment, Snapshot, all_layers, assemble, layers_by_token
from boostr.runtime import agreement

_NODE_BYTES, _TOKEN_BYTES = 1024, 40  # what Python takes for them


@dataclass(eq=False)
class _Node:
    parent: "_Node | None"
    edge: Hashable  # its key in its parent's `children`, or among the roots
    start: int  # the position of its first token
    tokens: list[int]
    by_token: frozenset[int]  # the layers of its segment. The snapshots have all the others
    segment: Segment
    needs_snapshot: bool  # if not, a row can be put together up to any of its tokens
    snapshots: dict[int, Snapshot] = field(default_factory=dict)  # by length
    children: "dict[Hashable, _Node]" = field(default_factory=dict)
    used: int = 0  # when it was last used

    @property
    def size(self) -> int:
        """Its bytes, without the snapshots."""
        return self.segment.size + _NODE_BYTES + _TOKEN_BYTES * len(self.tokens)


_Path = list[tuple[_Node, int]]  # each node, and up to where a sequence agrees with it


class PrefixStore:
    """Holds at most `budget` bytes. Sequences share a prefix only if their `key`s are equal.

    The ranks of a split model all count the largest share, so that they keep the same prefixes.
    """

    def __init__(self, budget: int) -> None:
        self.budget, self.size = budget, 0
        self._roots: dict[Hashable, _Node] = {}
        # The least recently used comes first. It is a leaf, since a node comes before its parent.
        self._nodes: OrderedDict[_Node, None] = OrderedDict()
        self._clock = 0

    def clear(self) -> bool:
        """Drop everything, and return whether there was anything."""
        had_any = bool(self._nodes)
        for node in self._nodes:
            node.children.clear()  # the cycles would keep the memory until a collection
        self._roots.clear()
        self._nodes.clear()
        self.size = 0
        return had_any

    def find(self, key: Hashable, tokens: list[int]) -> tuple[int, int]:
        """Return how many of the tokens `restore` would give, and how many the store has seen."""
        path = self._path(key, tokens)
        usable = _usable(path)
        return usable[-1][1] if usable else 0, path[-1][1] if path else 0

    def restore(self, key: Hashable, tokens: list[int], cache: Cache) -> None:
        """Put as many of the first tokens as possible into an empty cache of one row."""
        if path := _usable(self._path(key, tokens)):
            last, length = path[-1]
            segments = [node.segment for node, _ in path]
            assemble(cache, tokens[:length], segments, last.snapshots.get(length))
            self._touch([node for node, _ in path])

    def save(self, key: Hashable, tokens: list[int], cache: Cache, row: int) -> None:
        """Copy what the store lacks of a row that holds these tokens, unless that cannot fit."""
        if not tokens or not self.budget:
            return
        path, length, layers = self._path(key, tokens), len(tokens), all_layers(cache)
        nodes, start = [node for node, _ in path], path[-1][1] if path else 0
        if start < length:
            parent = nodes[-1] if nodes else None
            by_token = layers_by_token(cache, length) & (parent.by_token if parent else layers)
            edge = (start, tokens[start]) if parent else (key, tokens[0])
            segment = Segment(cache, row, by_token, start)
            segment.size = agreement.most(segment.size, "a segment's size")
            parts = tokens[start:], by_token, segment, by_token != layers
            nodes.append(_Node(parent, edge, start, *parts))
        last, snapshot = nodes[-1], None
        if last.needs_snapshot and length not in last.snapshots:
            snapshot = Snapshot(cache, row, layers - last.by_token)
            snapshot.size = agreement.most(snapshot.size, "a snapshot's size")
        added = snapshot.size if snapshot else 0
        if sum(node.size for node in nodes) + added > self.budget:
            return
        with agreement.all_or_none("keeping a prefix"):
            if snapshot:
                snapshot.copy()
            if start < length:
                last.segment.copy()
        if start < length:
            (last.parent.children if last.parent else self._roots)[last.edge] = last
            added += last.size
        if snapshot:
            last.snapshots[length] = snapshot
        self._touch(nodes)
        size = self.size + added
        while size > self.budget:
            oldest = next(iter(self._nodes))
            size -= _thin(oldest) or self._evict(oldest)
        self.size = size

    def _path(self, key: Hashable, tokens: list[int]) -> _Path:
        path, node = [], self._roots.get((key, tokens[0])) if tokens else None
        while node is not None:
            beside = tokens[node.start : node.start + len(node.tokens)]
            at = node.start + shared_length(node.tokens, beside)
            path.append((node, at))
            node = node.children.get((at, tokens[at])) if at < len(tokens) else None
        return path

    def _touch(self, nodes: list[_Node]) -> None:
        self._clock += 1
        for node in reversed(nodes):
            node.used, self._nodes[node] = self._clock, None
            self._nodes.move_to_end(node)

    def _evict(self, leaf: _Node) -> int:
        """Drop a leaf, and return the bytes that this frees."""
        del self._nodes[leaf], (leaf.parent.children if leaf.parent else self._roots)[leaf.edge]
        return leaf.size + sum(snapshot.size for snapshot in leaf.snapshots.values())


def _usable(path: _Path) -> _Path:
    """Cut a path back to the last length at which every layer's state is known."""
    for count, (node, at) in reversed([*enumerate(path)]):
        lengths = [n for n in node.snapshots if n <= at] if node.needs_snapshot else [at]
        if lengths:
            return [*path[:count], (node, max(lengths))]
    return []


def _thin(leaf: _Node) -> int:
    """Drop one snapshot of a leaf's sequence, and return its bytes, or 0 if only one is left.

    It is the one that leaves the smallest gap. Nodes that others have used since are spared.
    """
    owners: dict[int, _Node] = {}
    node: _Node | None = leaf
    first = 0
    while node is not None and node.used == leaf.used:
        owners |= dict.fromkeys(node.snapshots, node)
        first, node = node.start, node.parent
    lengths = [first, *sorted(owners)]
    gaps = {lengths[n]: lengths[n + 1] - lengths[n - 1] for n in range(1, len(lengths) - 1)}
    if not gaps:
        return 0
    length = min(gaps, key=gaps.__getitem__)
    return owners[length].snapshots.pop(length).size
