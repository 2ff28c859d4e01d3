/* Every kernel, built for one instruction set. A file that includes this defines LANES (the floats
   in a vector), ROWS (the rows in a tile) and NAME (what the set is called). */
#include "simd.h"

#include "types.h"
#include "epilogue.h"
#include "tiles.h"

#include "matmul.h"
#include "window.h"
#include "rows.h"
#include "attention.h"
#include "elementwise.h"
#include "copies.h"
#include "scans.h"
#include "selection.h"
#include "forest.h"
#include "recurrent.h"
#include "doubles.h"

/* Each handler, and the struct of its parameters. */
#define EACH_KERNEL(X) \
  X(matmul, Matmul) X(window, Window) X(reduce, Rows) X(softmax, Rows) X(normalize, Rows) \
  X(attention, Attention) X(elementwise, Elementwise) X(copy, Copy) X(narrow, Narrow) \
  X(rearrange, Rearrange) X(gather, Gather) X(blend, Blend) X(log_softmax, Scan) X(running_sum, Scan) \
  X(extremes, Scan) X(top, Top) X(suppress, Suppress) X(forest, Forest) X(recurrent, Recurrent) \
  X(multiply_doubles, Doubles)

#define ENTRY_POINT(handler, Parameters)                           \
  static void *enter_##handler(FFI_CallFrame *frame) {             \
    return is_profiling && frame->attrs.size ? profile(handler, frame) : handler(frame); \
  }
EACH_KERNEL(ENTRY_POINT)

#define KERNEL(handler, Parameters) {#handler, Parameters##_names, enter_##handler},
#define DECLARATION(Name) {#Name, Name##_names}
#define QUOTED(name) #name
#define DEFINE_SET(name) const InstructionSet name = {QUOTED(name), WIDTH, exports, HAS_QUADS}

static const Export exports[] = {
    EACH_KERNEL(KERNEL)
    DECLARATION(Step), DECLARATION(Operation), DECLARATION(Source),
    DECLARATION(Layout), DECLARATION(Type), DECLARATION(Combination), DECLARATION(Cell),
    {NULL},
};

DEFINE_SET(NAME);
