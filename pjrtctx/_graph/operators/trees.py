"""Ensembles of decision trees. Without our kernel, they are all walked a level at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import eq, ge, gt, le, lt, ne
from typing import Any

import numpy as np

from pjrtctx._graph.interface import jnp, lax, ranges
from pjrtctx._graph.operators.classical import as_rows, transformed
from pjrtctx._graph.operators.table import ML, Context, operator
from pjrtctx._graph.values import Value

MODES = "LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER"
AGGREGATES = "AVERAGE", "SUM", "MIN", "MAX"
TRANSFORMS = "NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"
PATHS_AT_ONCE = 2**20  # rows times trees, which limits the memory

_TESTS = le, lt, ge, gt, eq, ne
# What each mode says of a value that is less than the threshold, equal, greater, and NaN.
_OUTCOMES = np.array([test(np.array([-1, 0, 1, np.nan]), 0) for test in (*_TESTS, eq)])


@dataclass
class Forest:
    """Arrays with an entry for each node. Both children of a leaf are the leaf itself."""

    roots: Any
    features: Any
    thresholds: Any
    modes: Any
    children: Any  # for a false test, and then for a true one
    missing_is_true: Any
    votes: Any  # for each target, and NaN where the node has no vote
    members: Any = None  # the values that each MEMBER test looks for, filled up with NaN

    aggregate: str = "SUM"

    @cached_property
    def depth(self) -> int:
        nodes = self.roots
        for depth in range(len(self.features) + 1):
            if not len(nodes := nodes[self.children[nodes, 0] != nodes]):
                return depth
            nodes = np.unique(self.children[nodes])
        raise ValueError("a tree has a cycle")

    @cached_property
    def _tables(self) -> tuple[Any, ...]:
        """Returns the modes that occur, the children and features in int32, and the votes."""
        is_branch = self.children[:, 0] != np.arange(len(self.children))
        votes = np.where(np.isnan(self.votes), self._fill, self.votes).astype(self.thresholds.dtype)
        narrow = (each.ravel().astype(np.int32) for each in (self.children, self.features))
        return np.unique(self.modes[is_branch]), *narrow, votes

    @cached_property
    def _fill(self) -> float:
        return {"MIN": np.inf, "MAX": -np.inf}.get(self.aggregate, 0)

    @cached_property
    def limits(self) -> tuple[int, bool, float]:
        """The last feature that it reads, whether a missing value may pass, and the least vote."""
        return self.features.max(initial=0), self.missing_is_true.any(), np.nanmin(self.votes)

    @cached_property
    def _for_kernel(self) -> tuple[Any, ...]:
        """Returns the roots, nodes, members and votes of forest.h."""
        is_leaf = self.children[:, 0] == np.arange(len(self.children))
        is_true = _OUTCOMES[self.modes] | (self.missing_is_true[:, None] & (np.arange(4) == 3))
        is_set = ~is_leaf & (self.modes == MODES.index("MEMBER"))
        sets = np.sort(self.members if np.any(is_set) else np.zeros((len(is_leaf), 0)))
        has_vote, has_member = ~np.isnan(self.votes), ~np.isnan(sets)
        counts = has_vote.sum(1), has_member.sum(1)
        runs = [np.column_stack([each.cumsum() - each, each]) for each in counts]
        nodes = np.column_stack(
            [
                self.thresholds.astype(np.float64)[:, None].view(np.uint32),
                np.take_along_axis(self.children, is_true.astype(int), 1),
                self.features,
                np.where(is_leaf[:, None], *runs),
                is_set,
            ]
        )
        votes = np.column_stack([self.votes[has_vote], np.nonzero(has_vote)[1]])
        spares = np.append(sets[has_member], np.zeros(1)), np.vstack([votes, [0, 0]])
        return self.roots.astype(np.uint32), nodes.astype(np.uint32), *spares

    def leaves(self, x: Value) -> Value:
        """Returns the leaf that each row reaches in each tree, as [trees, rows]."""
        modes, children, features, _ = self._tables
        rows, columns = jnp.arange(len(x), np.int32), x.T.ravel()

        def descend(_: Value, nodes: Value) -> Value:
            def of(table: Any) -> Value:
                return jnp.take(table, nodes, 0)

            value = jnp.take(columns, of(features) * len(x) + rows, 0)
            goes: Value = False
            for mode in modes:
                if MODES[mode] == "MEMBER":
                    holds = (value[..., None] == of(self.members)).any(-1)
                else:
                    holds = _TESTS[mode](value, of(self.thresholds))
                goes = holds if mode == modes[0] else jnp.where(of(self.modes) == mode, holds, goes)
            if self.limits[1]:
                goes |= (value != value) & of(self.missing_is_true)
            return jnp.take(children, 2 * nodes + goes, 0)

        roots = jnp.broadcast_to(self.roots.astype(np.int32)[:, None], (len(self.roots), len(x)))
        return lax.fori_loop(0, self.depth, descend, roots)

    def scores(self, x: Value, context: Context) -> Value:
        x = as_rows(x, self.thresholds.dtype)
        if self.depth and self.limits[0] >= x.shape[1]:
            raise ValueError(f"it reads feature {self.features.max()}, of {x.shape[1]}")
        rows, targets = jnp.asarray(ranges.padded(x)), self.votes.shape[1]
        if context.has_kernel_for(rows, np.float32, np.float64):
            way = {"MIN": 1, "MAX": 2}.get(self.aggregate, 0)
            total = lax.kernel("forest", rows, *self._for_kernel, targets=targets, combination=way)
            total = (jnp.where(total != total, 0, total) if way else total).astype(x.dtype)
        else:
            total = self._by_levels(rows)
        total = total / len(self.roots) if self.aggregate == "AVERAGE" else total
        return ranges.ranged(total, [x.shape[0], targets])

    def _by_levels(self, rows: Value) -> Value:
        combine = {"MIN": jnp.min, "MAX": jnp.max}.get(self.aggregate, jnp.sum)
        votes = self._tables[-1]

        def score(rows: Value) -> Value:
            total = combine(jnp.take(votes, self.leaves(rows), 0), 0)
            return jnp.where(total == self._fill, 0, total)

        count, most = len(rows), max(PATHS_AT_ONCE // len(self.roots), 1)
        if count <= most:
            return score(rows)
        share = -(-count // -(-count // most))
        rows = jnp.pad(rows, [(0, -count % share), (0, 0)])
        total = lax.map(score, rows.reshape(-1, share, rows.shape[1]))
        return total.reshape(len(rows), -1)[:count]


def _floats(given: Mapping[str, Any], name: str, context: Context) -> Any:
    tensor = given.get(f"{name}_as_tensor")
    return np.array(given.get(name, ()), np.float32) if tensor is None else context.known(tensor)


def _listed_forest(
    given: Mapping[str, Any], prefix: str, count: int, dtype: Any, aggregate: str, context: Context
) -> Forest:
    """Reads the attributes of the older operators, which name a node by its tree and its id."""
    trees, ids = given["nodes_treeids"], given["nodes_nodeids"]
    places = {pair: at for at, pair in enumerate(zip(trees, ids, strict=True))}
    modes = [name.removeprefix("BRANCH_") for name in given["nodes_modes"]]
    rows = zip(trees, modes, given["nodes_falsenodeids"], given["nodes_truenodeids"], strict=True)
    children = [
        (at, at) if mode == "LEAF" else (places[tree, false], places[tree, true])
        for at, (tree, mode, false, true) in enumerate(rows)
    ]
    weights = _floats(given, f"{prefix}_weights", context)
    leaves = [
        places[pair]
        for pair in zip(given[f"{prefix}_treeids"], given[f"{prefix}_nodeids"], strict=True)
    ]
    votes = np.full((len(ids), count), np.nan)
    votes[leaves, given[f"{prefix}_ids"]] = 0
    np.add.at(votes, (leaves, given[f"{prefix}_ids"]), weights)
    return Forest(
        roots=np.unique(trees, return_index=True)[1],
        features=np.where(np.array(modes) == "LEAF", 0, given["nodes_featureids"]),
        thresholds=_floats(given, "nodes_values", context).astype("f8" if dtype == "f8" else "f4"),
        modes=np.array([MODES.index(each) if each != "LEAF" else 0 for each in modes], np.int8),
        children=np.array(children),
        missing_is_true=np.array(
            given.get("nodes_missing_value_tracks_true") or [0] * len(ids), bool
        ),
        votes=votes,
        aggregate=aggregate,
    )


@operator("TreeEnsembleRegressor", ML)
def regressor(
    x: Value,
    *,
    n_targets: int = 1,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    context: Context,
    **given: Any,
) -> Value:
    def forest(dtype: Any) -> Forest:
        return _listed_forest(given, "target", n_targets, dtype, aggregate_function, context)

    y = context.once(forest, x.dtype).scores(x, context)
    base = _floats(given, "base_values", context)
    y = (y + base if base.size else y).astype(np.float32)
    return y if n_targets == 1 and post_transform != "PROBIT" else transformed(y, post_transform)


@operator("TreeEnsembleClassifier", ML)
def classifier(
    x: Value,
    *,
    classlabels_int64s: Sequence[int] = (),
    post_transform: str = "NONE",
    context: Context,
    **given: Any,
) -> tuple[Value, Value]:
    labels, base = np.array(classlabels_int64s), _floats(given, "base_values", context)
    voted = context.once(lambda: sorted(set(given["class_ids"])))
    count = max(len(labels), voted[-1] + 1)
    forest = context.once(
        lambda t: _listed_forest(given, "class", count, t, "SUM", context), x.dtype
    )
    y = forest.scores(x, context)
    if len(labels) != 2 or len(voted) > 1:
        y = y + base if base.size else y
        return jnp.take(labels, y.argmax(1), 0), transformed(y.astype(np.float32), post_transform)
    # With two classes the trees may vote for only one, which ONNX Runtime takes for the second.
    y = (y[:, voted[0]] + (base[-1] if base.size else 0)).astype(np.float32)
    is_share = forest.limits[2] >= 0 and base.size < 2 and post_transform != "LOGISTIC"
    chosen = jnp.take(labels, (y > 0.5 * is_share).astype(np.int32), 0)
    if is_share:
        return chosen, jnp.stack([1 - y, y], 1)
    return chosen, transformed(jnp.stack([-y, y], 1), post_transform)


@operator("TreeEnsemble", ML)
def ensemble(
    x: Value,
    *,
    n_targets: int = 1,
    aggregate_function: int = 1,
    post_transform: int = 0,
    context: Context,
    **given: Any,
) -> Value:
    def forest(dtype: Any) -> Forest:
        return _numbered_forest(given, n_targets, dtype, AGGREGATES[aggregate_function], context)

    y = context.once(forest, x.dtype).scores(x, context)
    is_plain = n_targets == 1 and TRANSFORMS[post_transform] != "PROBIT"
    return y if is_plain else transformed(y, TRANSFORMS[post_transform])


def _numbered_forest(
    given: Mapping[str, Any], n_targets: int, dtype: Any, aggregate: str, context: Context
) -> Forest:
    modes, weights = (context.known(given[name]) for name in ("nodes_modes", "leaf_weights"))
    count, leaves = len(modes), np.arange(len(weights)) + len(modes)
    sides = [
        np.add(given[f"nodes_{side}nodeids"], np.multiply(given[f"nodes_{side}leafs"], count))
        for side in ("false", "true")
    ]
    votes = np.full((count + len(leaves), n_targets), np.nan)
    votes[leaves, given["leaf_targetids"]] = weights
    values = context.known(given.get("membership_values", np.zeros(0)))
    sets = np.split(values, np.flatnonzero(np.isnan(values)) + 1)
    members = np.full((len(votes), max(map(len, sets))), np.nan, dtype)
    for node, each in zip(np.flatnonzero(modes == MODES.index("MEMBER")), sets, strict=False):
        members[node, : len(each)] = each

    def with_leaves(array: Any) -> Any:
        return np.pad(array, (0, len(leaves)))

    return Forest(
        roots=np.array(given["tree_roots"]),
        features=with_leaves(given["nodes_featureids"]),
        thresholds=with_leaves(context.known(given["nodes_splits"])).astype(dtype),
        modes=with_leaves(modes),
        children=np.stack([np.append(side, leaves) for side in sides], 1),
        missing_is_true=with_leaves(given.get("nodes_missing_value_tracks_true", [0] * count)) > 0,
        votes=votes,
        members=members,
        aggregate=aggregate,
    )
