/* Every kernel, built for one instruction set. A file that includes this defines LANES (the floats
   in a vector), ROWS (the rows in a tile) and NAME (what the set is called). */
#include "simd.h"

#include "epilogue.h"
#include "tiles.h"

#include "matmul.h"

#define KERNEL(handler, Parameters) {#handler, Parameters##_names, handler}
#define DECLARATION(Name) {#Name, Name##_names}
#define QUOTED(name) #name
#define DEFINE_SET(name) const InstructionSet name = {QUOTED(name), WIDTH, exports}

static const Export exports[] = {
    KERNEL(matmul, Matmul),
    DECLARATION(Step), DECLARATION(Operation), DECLARATION(Source),
    DECLARATION(Layout), DECLARATION(WeightType),
    {NULL},
};

DEFINE_SET(NAME);
