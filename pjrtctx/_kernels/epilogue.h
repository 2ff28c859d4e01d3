/* The elementwise operations that follow a kernel, applied to each tile before it is written.

   epilogue.py compiles them into steps for a machine with one accumulator, which is the tile.
   Every kernel sees its result as a matrix, whose columns are the last axis. */
#pragma once

#define SLOTS 12 /* tiles that the steps can set aside; expressions.py has the same number */

CHOICES(Operation, LOAD, SAVE, ADD, SUBTRACT, SUBTRACT_FROM, MULTIPLY, MULTIPLY_ADD, DIVIDE,
        DIVIDE_INTO, MAXIMUM, MINIMUM, LESS, GREATER, LESS_EQUAL, GREATER_EQUAL, EQUAL, AND, AND_NOT,
        CLEAR, OR, XOR, RELU, SQRT, EXPONENTIAL, TANH, ERF, LOGISTIC, SILU, GELU, HARD_SWISH,
        ROUND, TO_FLOAT, TO_INT8, TO_UINT8, QUANTIZE, AT_LEAST, AT_MOST);
CHOICES(Source, NOTHING, NUMBER, SLOT, ARRAY);

/* `index` says which slot or which array, or holds the bits of the number. An array has its value
   for a row and a column at
       item / (1 + item_repeats) * item_stride + row % item_rows * row_stride + column * column_stride,
   where `item` is row / item_rows. Its `type` is widened to float32.
   `addend` holds the bits of the number that MULTIPLY_ADD adds. */
PARAMETERS(Step, operation, source, index, item_rows, item_stride, row_stride, column_stride, addend,
           item_repeats, type);

typedef float Tile[ROWS][WIDTH] __attribute__((aligned(64)));

typedef struct {
  int64_t step_count, columns;
  const Step *steps;
  FFI_Buffer **arrays;
  float *out;
  int64_t out_type; /* only FLOAT32 suits a kernel that finishes its result in place */
  int64_t dead[3]; /* the padding at the end of three axes, which each kernel chooses */
} Epilogue;

/* A call's first operand holds the kernel's parameters, then this, then the steps. The last operands
   are the real size of each axis whose room is not 0 here, and then the arrays that the steps read. */
typedef struct { int64_t step_count, array_count, out_type, room[3]; } Header;

static Epilogue read_epilogue(FFI_CallFrame *frame, size_t parameter_bytes, int64_t columns) {
  const Header *header = (const Header *)((char *)frame->args.args[0]->data + parameter_bytes);
  FFI_Buffer **arrays = frame->args.args + frame->args.size - header->array_count, **size = arrays;
  Epilogue epilogue = {header->step_count, columns, (const Step *)(header + 1), arrays, frame->rets.rets[0]->data,
                       header->out_type};
  for (int axis = 2; axis >= 0; axis--)
    if (header->room[axis]) {
      const int64_t real = *(uint32_t *)(*--size)->data;
      epilogue.dead[axis] = MAX(header->room[axis] - real, 0);
    }
  if (header->out_type == FLOAT32) prefer_huge_pages(frame);
  return epilogue;
}

typedef struct {
  int64_t row, column, rows, columns; /* `columns` may be more than a tile has */
} Place;

typedef struct {
  const float *data;
  int64_t stride;
} Operand;

/* Finds an array's values for a tile. They are read where they lie if they have the tile's form. */
INLINE Operand array_operand(const Step *step, const char *array, const Place *at, Tile spare, const int type) {
  int64_t row = at->row, repeat = 0, first = at->column * step->column_stride;
  if (row >= step->item_rows) {
    int64_t item = row / step->item_rows;
    if (step->item_repeats) repeat = item % (1 + step->item_repeats), item /= 1 + step->item_repeats;
    first += item * step->item_stride, row %= step->item_rows;
  }
  const int64_t stride = step->row_stride;
  const bool in_one_item = row + (stride ? ROWS : at->rows) <= step->item_rows;
  if (in_one_item && step->column_stride && at->columns >= WIDTH) {
    if (type == FLOAT32) return (Operand){(const float *)array + first + row * stride, stride};
    UNROLLED for (int r = 0; r < ROWS; r++)
      UNROLLED for (int c = 0; c < WIDTH; c += LANES) store(spare[r] + c, load_as(type, array, first + (row + r) * stride + c));
    return (Operand){spare[0], WIDTH};
  }

  int64_t rows = in_one_item && !stride ? 1 : ROWS;
  for (int r = 0; r < rows; r++) {
    const int64_t line = first + row * stride;
    for (int c = 0; c < WIDTH; c += LANES)
      store(spare[r] + c, step->column_stride ? load_some_as(type, array, line + c, at->columns - c)
                          : splat(type == FLOAT32 ? ((const float *)array)[line] : load_some_as(type, array, line, 1)[0]));
    if (r + 1 < at->rows && ++row == step->item_rows && (row = 0, repeat++ == step->item_repeats))
      repeat = 0, first += step->item_stride;
  }
  return (Operand){spare[0], rows == 1 ? 0 : WIDTH};
}

static __attribute__((noinline)) Operand narrow_operand(const Step *step, const char *array, const Place *at, Tile spare) {
  return step->type == UINT8 ? array_operand(step, array, at, spare, UINT8)
       : step->type == INT8 ? array_operand(step, array, at, spare, INT8) : array_operand(step, array, at, spare, FLOAT16);
}

#define EACH_VECTOR UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int h = 0; h < 2; h++)

/* These need more registers than the accumulator leaves, so they work on it in memory. */
static __attribute__((noinline)) void apply_function(int64_t operation, Tile tile, int64_t rows) {
#define APPLY(operation, formula)                            \
  case operation:                                            \
    for (int r = 0; r < rows; r++)                           \
      UNROLLED for (int c = 0; c < WIDTH; c += LANES) {      \
        Vector x = load(tile[r] + c);                        \
        store(tile[r] + c, formula);                         \
      }                                                      \
    break
  switch (operation) {
    APPLY(EXPONENTIAL, exponential(x));
    APPLY(TANH, hyperbolic_tangent(x));
    APPLY(ERF, error_function(x));
    APPLY(LOGISTIC, logistic(x));
    APPLY(SILU, x * logistic(x));
    APPLY(GELU, 0.5f * x * (1 + error_function(x * 0.7071067812f)));
  }
#undef APPLY
}

/* Runs the steps on a tile of sums, and writes it out. Rows that are not its own are ignored. */
static void finish_tile_into(const Epilogue *epilogue, const float (*sums)[WIDTH], const Place *at,
                             void *out, int64_t stride) {
  Tile slots[SLOTS], spare;
  Vector tile[ROWS][2];
  EACH_VECTOR tile[r][h] = load(sums[r] + h * LANES);

  for (const Step *step = epilogue->steps, *end = step + epilogue->step_count; step < end; step++) {
    Operand operand = {spare[0], 0};
    if (step->source == NUMBER) {
      store(spare[0], (Vector)((Words){0} + (uint32_t)step->index));
      store(spare[0] + LANES, load(spare[0]));
    } else if (step->source == SLOT) {
      operand = (Operand){slots[step->index][0], WIDTH};
    } else if (step->source == ARRAY) {
      const char *array = epilogue->arrays[step->index]->data;
      operand = step->type == FLOAT32 ? array_operand(step, array, at, spare, FLOAT32) : narrow_operand(step, array, at, spare);
    }
#define UNARY(operation, formula) \
  case operation: EACH_VECTOR { Vector x = tile[r][h]; tile[r][h] = (Vector)(formula); } break
#define BINARY(operation, formula) \
  UNARY(operation, ({ Vector y = load(operand.data + r * operand.stride + h * LANES); formula; }))
    switch (step->operation) {
      BINARY(LOAD, ((void)x, y));
      BINARY(ADD, x + y);
      BINARY(SUBTRACT, x - y);
      BINARY(SUBTRACT_FROM, y - x);
      BINARY(MULTIPLY, x * y);
      BINARY(MULTIPLY_ADD, x * y + as_float(step->addend));
      BINARY(DIVIDE, x / y);
      BINARY(DIVIDE_INTO, y / x);
      BINARY(MAXIMUM, maximum(x, y));
      BINARY(MINIMUM, minimum(x, y));
      BINARY(AT_LEAST, at_least(x, y));
      BINARY(AT_MOST, at_most(x, y));
      UNARY(QUANTIZE, quantized(x, as_float(step->index)));
      BINARY(LESS, x < y);
      BINARY(GREATER, x > y);
      BINARY(LESS_EQUAL, x <= y);
      BINARY(GREATER_EQUAL, x >= y);
      BINARY(EQUAL, x == y);
      BINARY(AND, (Integers)x & (Integers)y);
      BINARY(AND_NOT, (Integers)x & ~(Integers)y);
      BINARY(CLEAR, ~(Integers)x & (Integers)y);
      BINARY(OR, (Integers)x | (Integers)y);
      BINARY(XOR, (Integers)x ^ (Integers)y);
      UNARY(RELU, (Integers)x & ~(x <= 0));
      UNARY(SQRT, square_root(x));
      UNARY(HARD_SWISH, x * within(x * (1.0f / 6) + 0.5f, 0, 1));
      UNARY(ROUND, round_to_even(x));
      UNARY(TO_FLOAT, to_floats((Integers)x));
      UNARY(TO_INT8, saturated(x, -128, 127));
      UNARY(TO_UINT8, saturated(x, 0, 255));
      case SAVE:
        EACH_VECTOR store(slots[step->index][r] + h * LANES, tile[r][h]);
        break;
      default:
        EACH_VECTOR store(spare[r] + h * LANES, tile[r][h]);
        apply_function(step->operation, spare, at->rows);
        EACH_VECTOR tile[r][h] = load(spare[r] + h * LANES);
    }
#undef UNARY
#undef BINARY
  }

  const int64_t rows = at->rows, columns = at->columns;
  const int type = epilogue->out_type;
  if (columns >= WIDTH && type != FLOAT16) {
    if (type == FLOAT32) { EACH_VECTOR if (r < rows) store((float *)out + r * stride + h * LANES, tile[r][h]); }
    else { EACH_VECTOR if (r < rows) store_some_as(UINT8, out, r * stride + h * LANES, tile[r][h], LANES); }
    return;
  }
  EACH_VECTOR store(spare[r] + h * LANES, tile[r][h]);
  for (int r = 0; r < rows; r++)
    for (int c = 0; c < MIN(columns, WIDTH); c += LANES)
      if (type == FLOAT32) store_some((float *)out + r * stride + c, load(spare[r] + c), columns - c);
      else if (type == FLOAT16) store_some_as(FLOAT16, out, r * stride + c, load(spare[r] + c), columns - c);
      else store_some_as(UINT8, out, r * stride + c, load(spare[r] + c), columns - c);
}

INLINE void finish_tile(const Epilogue *epilogue, const float (*sums)[WIDTH], const Place *at) {
  char *out = (char *)epilogue->out + bytes_of(epilogue->out_type, at->row * epilogue->columns + at->column);
  finish_tile_into(epilogue, sums, at, out, epilogue->columns);
}

/* Runs the steps on a part of the result that a kernel has already written. */
static void finish_in_place(const Epilogue *epilogue, Place part) {
  for (int64_t row = 0; epilogue->step_count && row < part.rows; row += ROWS)
    for (int64_t column = 0; column < part.columns; column += WIDTH) {
      Place at = {part.row + row, part.column + column, MIN(ROWS, part.rows - row), part.columns - column};
      const float *out = epilogue->out + at.row * epilogue->columns + at.column;
      Tile sums;
      EACH_VECTOR store(sums[r] + h * LANES, r >= at.rows ? (Vector){0} :
                        load_some(out + r * epilogue->columns + h * LANES, at.columns - h * LANES));
      finish_tile(epilogue, sums, &at);
    }
}
