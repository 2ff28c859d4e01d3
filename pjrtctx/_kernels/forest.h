/* Ensembles of decision trees. Every index that a table holds is clamped, since a program supplies them. */
#pragma once

/* The operands are the rows, the int32 roots, the nodes, the members and the votes.
   The result has a float64 for each row and target, which is NaN if nothing voted for a minimum or maximum. */
PARAMETERS(Forest, rows, features, type, trees, nodes, members, votes, targets, combination);

/* A branch that has a `count` of members tests whether the value is among those, which are in order.
   A leaf is each of its own children, and has a `count` of votes. */
typedef struct {
  double threshold;
  uint32_t children[4]; /* for a value that is less, equal or a member, greater, and NaN */
  uint32_t feature, first, count, is_set;
} TreeNode;

typedef struct { double weight, target; } Vote;

#define WALKS 8        /* that go on side by side, so that one need not wait for another's memory */
#define FOREST_ROWS 64 /* that go down some trees while those are in the cache */

static bool is_member(const Forest *p, const double *members, const TreeNode *node, double value) {
  int64_t low = node->first, high = MIN(low + node->count, p->members);
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (members[middle] == value) return true;
    if (members[middle] < value) low = middle + 1;
    else high = middle;
  }
  return false;
}

INLINE void walk(Call *call, int64_t row, int64_t tree, double *totals, const int type, const bool has_sets) {
  const Forest *p = call->p;
  const uint32_t *roots = call->operands[1]->data, last = p->nodes - 1, last_feature = p->features - 1;
  const TreeNode *nodes = call->operands[2]->data;
  const void *x = (const char *)call->operands[0]->data + row * p->features * (type == FLOAT32 ? 4 : 8);
  uint32_t places[WALKS], moved = true;
  UNROLLED for (int i = 0; i < WALKS; i++) places[i] = MIN(roots[MIN(tree + i, p->trees - 1)], last);
  for (int64_t level = 0; moved && level < p->nodes; level++) {
    moved = false;
    UNROLLED for (int i = 0; i < WALKS; i++) {
      const TreeNode *node = nodes + places[i];
      const uint32_t feature = MIN(node->feature, last_feature);
      const double value = type == FLOAT32 ? ((const float *)x)[feature] : ((const double *)x)[feature];
      int way = !(value < node->threshold) + !(value <= node->threshold) + (value != value);
      if (has_sets && node->is_set && way < 3) way = is_member(p, call->operands[3]->data, node, value);
      const uint32_t next = MIN(node->children[way], last);
      moved |= next ^ places[i], places[i] = next;
    }
  }
  const Vote *votes = call->operands[4]->data;
  for (int i = 0; i < MIN(WALKS, p->trees - tree); i++)
    for (int64_t at = nodes[places[i]].first, end = MIN(at + nodes[places[i]].count, p->votes); at < end; at++) {
      double *total = totals + MIN((uint64_t)(int64_t)votes[at].target, (uint64_t)p->targets - 1);
      const double weight = votes[at].weight;
      if (p->combination == SUM) *total += weight;
      else if (!(p->combination == LARGEST ? *total >= weight : *total <= weight)) *total = weight;
    }
}

static void score_rows(Call *call, int64_t first, int64_t end) {
  const Forest *p = call->p;
  double *out = call->results[0]->data;
  for (int64_t at = first * p->targets; at < end * p->targets; at++) out[at] = p->combination == SUM ? 0 : NAN;
  for (; first < end; first += FOREST_ROWS)
    for (int64_t tree = 0; tree < p->trees; tree += WALKS)
      for (int64_t row = first; row < MIN(first + FOREST_ROWS, end); row++)
        if (p->type == FLOAT64) walk(call, row, tree, out + row * p->targets, FLOAT64, true);
        else if (p->members) walk(call, row, tree, out + row * p->targets, FLOAT32, true);
        else walk(call, row, tree, out + row * p->targets, FLOAT32, false);
}

static void *forest(FFI_CallFrame *frame) {
  const Forest *p = frame->args.args[0]->data;
  return in_runs(frame, p->rows, 1024 * p->rows * p->trees, score_rows);
}
