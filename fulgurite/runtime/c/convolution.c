/* Convolutions of floats, and their gradients, as sums of matmuls that copy no image.

   Each matmul is out[row][column] = start + sum over depth of a[row + depth] * b[depth][column].
   Columns are channels, and adjacent in memory. Rows and depth each range over several strided
   axes, such as the batch and the pixels, or the taps and the channels. In a depthwise convolution
   `a` has columns too. */
#include <string.h>

typedef float vector __attribute__((vector_size(32), aligned(4), may_alias));
typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));

/* A tile of the result lives in registers, a panel of `b` in the first cache, and a block of `a`
   in the second. A thread is worth starting for THREAD_WORK multiplications. */
enum { LANES = 8, VECTORS = 2, COLUMNS = VECTORS * LANES, ROWS = 6, BLOCK_ROWS = 192, DEPTH = 160 };
enum { AXES = 4, THREAD_WORK = 1 << 18, THREAD_COPIES = 1 << 15 };

#define UNROLLED _Pragma("GCC unroll 16")
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
typedef int32_t lanes __attribute__((vector_size(16)));
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (lanes){__VA_ARGS__})
#endif

/* `other` is the stride in `out` for rows, and in `b` for depth. */
typedef struct { int64_t extent, a, other; } Axis;
typedef struct { int64_t a, b, out, height, length; Axis rows[AXES], depth[AXES]; } Matmul;
/* A weight as [count][width][size]. In panels it is [width / COLUMNS][count][size][COLUMNS]. */
typedef struct { int64_t count, size; } Panels;
typedef struct {
  int64_t width, is_depthwise;
  int64_t work, activations, weights; /* How many multiplications, and elements to read. */
  /* If set, all matmuls add up to the weight's gradient. If not, each fills rows of its own. */
  int64_t gives_weight;
  Panels panels; /* Empty if the matmuls can read the weight where it is. */
  int64_t count;
  Matmul matmuls[];
} Plan;

INLINE int64_t parts_of(int64_t length, int64_t part) { return (length + part - 1) / part; }

/* The offsets of `count` points from the `first` on, with the last axis running fastest. */
static void offsets(int64_t *a, int64_t *other, const Axis *axes, int64_t first, int64_t count) {
  int64_t index[AXES], at_a = 0, at_other = 0;
  for (int d = AXES - 1; d >= 0; d--) {
    index[d] = first ? first % axes[d].extent : 0, first = first ? first / axes[d].extent : 0;
    at_a += index[d] * axes[d].a, at_other += index[d] * axes[d].other;
  }
  for (int64_t i = 0; i < count; i++) {
    a[i] = at_a, other[i] = at_other;
    UNROLLED for (int d = AXES - 1; d >= 0; d--) {
      at_a += axes[d].a, at_other += axes[d].other;
      if (++index[d] < axes[d].extent) break;
      at_a -= index[d] * axes[d].a, at_other -= index[d] * axes[d].other, index[d] = 0;
    }
  }
}

/* The rows of one block, times one panel of `b`. The last tile repeats the last row. */
typedef struct {
  int64_t a_rows[BLOCK_ROWS + ROWS], out_rows[BLOCK_ROWS + ROWS], a_depth[DEPTH], b_depth[DEPTH];
  int64_t height, length;
  int64_t a_ahead, out_ahead; /* From a row to what its place in the next block will first touch. */
  float panel[DEPTH * COLUMNS] __attribute__((aligned(64)));
} Block;

/* The sums start from `bias`, or without one from `out`. */
INLINE void tiles(const Block *block, float *out, const int64_t *out_rows, const float *a,
                  const float *bias, const int vectors, const int is_depthwise) {
  for (int64_t top = 0; top < block->height; top += ROWS) {
    vector sums[ROWS][VECTORS] = {0};
    const float *rows[ROWS];
    UNROLLED for (int i = 0; i < ROWS; i++) {
      rows[i] = a + block->a_rows[top + i];
      __asm__("" : "+r"(rows[i])); /* Or the compiler adds `a` again at each step. */
      __builtin_prefetch(out + out_rows[top + i] + (is_depthwise ? block->out_ahead : COLUMNS), 1);
      if (is_depthwise) __builtin_prefetch(rows[i] + block->a_ahead);
    }
    const vector *b = (const vector *)block->panel;
    const int64_t *end = block->a_depth + block->length;
    for (const int64_t *at = block->a_depth; at < end; at++, b += VECTORS)
      UNROLLED for (int i = 0; i < ROWS; i++)
        UNROLLED for (int v = 0; v < vectors; v++)
          sums[i][v] += is_depthwise ? ((const vector *)(rows[i] + *at))[v] * b[v]
                                     : rows[i][*at] * b[v];
    UNROLLED for (int i = 0; i < ROWS; i++)
      UNROLLED for (int v = 0; v < vectors; v++)
        sums[i][v] += ((const vector *)(bias ? bias : out + out_rows[top + i]))[v];
    UNROLLED for (int i = 0; i < ROWS; i++)
      UNROLLED for (int v = 0; v < vectors; v++)
        ((vector *)(out + out_rows[top + i]))[v] = sums[i][v];
  }
}

NEST void whole_vectors(const Block *block, float *out, const int64_t *out_rows, const float *a,
                        const float *bias, int64_t width, int is_depthwise) {
  if (is_depthwise && width > LANES) tiles(block, out, out_rows, a, bias, 2, 1);
  else if (is_depthwise) tiles(block, out, out_rows, a, bias, 1, 1);
  else if (width > LANES) tiles(block, out, out_rows, a, bias, 2, 0);
  else tiles(block, out, out_rows, a, bias, 1, 0);
}

/* Columns that fill no vector go through a wider copy. A depthwise convolution has none. */
NEST void part_of_a_vector(const Block *block, float *out, const float *a, const float *bias,
                           int64_t width) {
  float wide[BLOCK_ROWS + ROWS][COLUMNS], zeros[COLUMNS] = {0};
  int64_t rows[BLOCK_ROWS + ROWS];
  for (int64_t i = 0; i < block->height + ROWS; i++) rows[i] = i * COLUMNS;
  whole_vectors(block, wide[0], rows, a, zeros, width, 0);
  for (int64_t i = 0; i < block->height; i++) {
    float *row = out + block->out_rows[i];
    for (int64_t j = 0; j < width; j++) row[j] = wide[i][j] + (bias ? bias : row)[j];
  }
}

static void pack(Block *block, const float *b, int64_t width) {
  for (int64_t k = 0; k < block->length; k++) {
    const float *from = b + block->b_depth[k];
    vector *to = (vector *)(block->panel + k * COLUMNS);
    if (width % LANES) {
      to[0] = to[1] = (vector){0};
      memcpy(to, from, width * sizeof(float));
    } else {
      to[0] = ((const vector *)from)[0], to[1] = ((const vector *)from)[width > LANES];
    }
  }
}

typedef struct { int64_t start, stop; } Range;
typedef struct {
  const Plan *plan;
  float *out;
  const float *a, *b, *bias;
  int64_t across; /* Among how many threads the columns are shared. */
} Call;

INLINE Range share_of(int64_t length, int64_t unit, int64_t part, int64_t parts) {
  int64_t units = parts_of(length, unit);
  return (Range){units * part / parts * unit, least(units * (part + 1) / parts * unit, length)};
}

/* Pixels that are a large power of two apart would evict each other from the cache. */
static const float *gather(Block *block, float *to, const float *a) {
  enum { STEP = BLOCK_ROWS + LANES };
  for (int64_t k = 0; k < block->length; k++) {
    const float *from = a + block->a_depth[k];
    _Pragma("GCC unroll 4") for (int64_t i = 0; i < block->height; i++)
      to[k * STEP + i] = from[block->a_rows[i]];
    block->a_depth[k] = k * STEP;
  }
  for (int64_t i = 0; i < block->height + ROWS; i++) block->a_rows[i] = least(i, block->height - 1);
  return to;
}

static void find_rows(Block *block, const Matmul *m, int64_t top, int64_t height) {
  offsets(block->a_rows, block->out_rows, m->rows, top, block->height = height);
  for (int64_t i = height; i < height + ROWS; i++)
    block->a_rows[i] = block->a_rows[i - 1], block->out_rows[i] = block->out_rows[i - 1];
}

static void multiply(const Call *call, const Matmul *m, float *out, Range rows, Range depth,
                     Range columns, float *gathered) {
  static const float zeros[COLUMNS];
  const Plan *plan = call->plan;
  /* How far a column is from the same one of the panel before, over COLUMNS. */
  int64_t in_weight = plan->panels.count ? plan->panels.count * plan->panels.size : 1;
  int64_t in_b = plan->gives_weight ? 1 : in_weight, in_out = plan->gives_weight ? in_weight : 1;
  /* A depthwise convolution is bound by memory, which small blocks read nearly in order. */
  int64_t most_rows = plan->is_depthwise && !plan->gives_weight ? 4 * ROWS : BLOCK_ROWS;
  int64_t most_depth = plan->is_depthwise && plan->gives_weight ? DEPTH / 4 : DEPTH;
  /* Without depth, as where a stride skips the pixel, one empty step writes the bias. */
  int64_t length = depth.stop - depth.start, steps = length ? parts_of(length, most_depth) : 1;
  Block block;
  for (int64_t top = rows.start; top < rows.stop; top += most_rows)
    for (int64_t step = 0; step < steps; step++) {
      if (!step || gathered) find_rows(&block, m, top, least(most_rows, rows.stop - top));
      Range k = share_of(length, 1, step, steps);
      block.length = k.stop - k.start;
      offsets(block.a_depth, block.b_depth, m->depth, depth.start + k.start, block.length);
      block.out_ahead = most_rows * m->rows[AXES - 1].other;
      block.a_ahead = most_rows * m->rows[AXES - 1].a;
      if (length) block.a_ahead += block.a_depth[block.length - 1];
      const float *a = gathered ? gather(&block, gathered, call->a + m->a) : call->a + m->a;
      for (int64_t j = columns.start; j < columns.stop; j += COLUMNS) {
        int64_t width = least(COLUMNS, columns.stop - j);
        const float *bias = step || plan->gives_weight ? NULL : call->bias ? call->bias + j : zeros;
        float *to = out + m->out + j * in_out;
        pack(&block, call->b + m->b + j * in_b, width);
        if (plan->is_depthwise) whole_vectors(&block, to, block.out_rows, a + j, bias, width, 1);
        else if (width % LANES && !plan->gives_weight) part_of_a_vector(&block, to, a, bias, width);
        else whole_vectors(&block, to, block.out_rows, a, bias, width, 0);
      }
    }
}

INLINE int64_t floats_in_panels(const Plan *plan) {
  return parts_of(plan->width, COLUMNS) * COLUMNS * plan->panels.count * plan->panels.size;
}

/* Threads share the columns and the pixels. For the weight's gradient, those with other pixels
   add to another copy of it. */
static int share(int64_t thread, int64_t team, const void *given) {
  const Call *call = given;
  const Plan *plan = call->plan;
  int64_t part = thread / call->across, parts = team / call->across;
  Range columns = share_of(plan->width, COLUMNS, thread % call->across, call->across);
  int64_t panels = parts_of(columns.stop - columns.start, COLUMNS);
  float *out = call->out;
  OWNED float *gathered = NULL;
  if (plan->gives_weight) {
    out += part * floats_in_panels(plan);
    int64_t size = plan->panels.size;
    memset(out + columns.start * size, 0, panels * size * COLUMNS * sizeof(float));
    if (!plan->is_depthwise && panels >= 8 && plan->matmuls->depth[AXES - 1].a % 256 == 0)
      gathered = allocate(sizeof(float), DEPTH * (BLOCK_ROWS + LANES)); /* It works without. */
  }
  for (const Matmul *m = plan->matmuls; m < plan->matmuls + plan->count; m++) {
    Range rows = {0, m->height}, depth = {0, m->length};
    if (plan->gives_weight) depth = share_of(m->length, 1, part, parts);
    else rows = share_of(m->height, ROWS, part, parts);
    multiply(call, m, out, rows, depth, columns, gathered);
  }
  return 0;
}

/* The divisor of `team` with which each thread reads the least. */
static int64_t threads_across(const Plan *plan, int64_t team) {
  int64_t best = 1, panels = parts_of(plan->width, COLUMNS);
  for (int64_t n = 2; n <= least(team, panels); n++) {
    int is_even = team % n == 0 && (plan->width % (n * COLUMNS) == 0 || panels >= 8 * n);
    if (is_even && plan->weights / n + plan->activations * n / team <
                       plan->weights / best + plan->activations * best / team)
      best = n;
  }
  return best;
}

/* `to` gets the transposed sum of several copies of `from`, whose rows are `step` apart. */
typedef struct { float *data; int64_t step; } Rows;

INLINE void transpose(Rows to, Rows from, int64_t height, int64_t width, int64_t copies,
                      int64_t apart) {
  /* The outer loop is over the far-apart rows, of which the cache holds only a few at once. */
  const int is_across = to.step > from.step;
  for (int64_t outer = 0; outer < (is_across ? width : height); outer += 4)
    for (int64_t inner = 0; inner < (is_across ? height : width); inner += 4) {
      int64_t i = is_across ? inner : outer, j = is_across ? outer : inner;
      float *source = from.data + i * from.step + j, *target = to.data + j * to.step + i;
      if (i + 4 > height || j + 4 > width) {
        for (int64_t y = 0; y < least(4, height - i); y++)
          for (int64_t x = 0; x < least(4, width - j); x++) {
            float sum = source[y * from.step + x];
            for (int64_t n = 1; n < copies; n++) sum += source[n * apart + y * from.step + x];
            target[x * to.step + y] = sum;
          }
        continue;
      }
      quad v[4], t[4];
      UNROLLED for (int y = 0; y < 4; y++) v[y] = *(quad *)(source + y * from.step);
      for (int64_t n = 1; n < copies; n++)
        UNROLLED for (int y = 0; y < 4; y++) v[y] += *(quad *)(source + n * apart + y * from.step);
      UNROLLED for (int y = 0; y < 2; y++) {
        t[2 * y] = SHUFFLE(v[y], v[y + 2], 0, 4, 1, 5);
        t[2 * y + 1] = SHUFFLE(v[y], v[y + 2], 2, 6, 3, 7);
      }
      UNROLLED for (int y = 0; y < 2; y++) {
        *(quad *)(target + 2 * y * to.step) = SHUFFLE(t[y], t[y + 2], 0, 4, 1, 5);
        *(quad *)(target + (2 * y + 1) * to.step) = SHUFFLE(t[y], t[y + 2], 2, 6, 3, 7);
      }
    }
}

typedef struct { const Plan *plan; float *weight, *panels; int64_t copies; } Repacking;

/* From the weight to its panels, or from the panels of its gradient to that. */
static int repack(int64_t thread, int64_t team, const void *given) {
  enum { PIECE = 64 }; /* Of a panel, which stays in the first cache. */
  const Repacking r = *(const Repacking *)given;
  const int64_t width = r.plan->width, count = r.plan->panels.count, size = r.plan->panels.size;
  Range own = share_of(parts_of(width, COLUMNS) * count, 1, thread, team);
  for (int64_t at = own.start; at < own.stop; at++) {
    int64_t left = at / count * COLUMNS, columns = least(COLUMNS, width - left);
    for (int64_t k = 0; k < size; k += PIECE) {
      Rows weight = {r.weight + (at % count * width + left) * size + k, size};
      Rows panel = {r.panels + (at * size + k) * COLUMNS, COLUMNS};
      int64_t length = least(PIECE, size - k), apart = floats_in_panels(r.plan);
      if (r.plan->gives_weight) transpose(weight, panel, length, columns, r.copies, apart);
      else transpose(panel, weight, columns, length, 1, 0);
    }
  }
  return 0;
}

/* Returns whether memory ran out. */
int convolve(int64_t threads, const Plan *plan, float *out, float *a, float *b, float *bias) {
  int64_t team = team_size(threads, threads, plan->work, THREAD_WORK);
  int64_t across = threads_across(plan, team), copies = plan->gives_weight ? team / across : 1;
  int64_t size = floats_in_panels(plan) * copies;
  int64_t packers = team_size(threads, threads, size, THREAD_COPIES);
  OWNED float *panels = size ? allocate(sizeof(float), size) : NULL;
  if (size && !panels) return 1;
  if (plan->gives_weight) {
    in_parallel(share, &(Call){plan, panels, a, b, NULL, across}, team, threads);
    return in_parallel(repack, &(Repacking){plan, out, panels, copies}, packers, threads);
  }
  if (size) in_parallel(repack, &(Repacking){plan, b, panels, 1}, packers, threads);
  return in_parallel(share, &(Call){plan, out, a, size ? panels : b, bias, across}, team, threads);
}
