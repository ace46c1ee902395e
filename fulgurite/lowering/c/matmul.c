/* The product of float matrices on 512-bit vectors. Every sum runs in one order on one thread,
   so the result does not depend on the number of threads. */
#include <stddef.h>
#include <string.h>

typedef float vector __attribute__((vector_size(64), aligned(4), may_alias));
typedef struct { float *data; int64_t batch, row, column; } Matrix; /* With its strides. */

/* A tile of the result lives in registers, a strip of `a` in the first cache, and a block of `b`
   in the second. */
enum { LANES = 16, VECTORS = 4, ROWS = 6, COLUMNS = LANES * VECTORS };
enum { BLOCK_ROWS = 96, BLOCK_COLUMNS = 512, DEPTH = 256, PACKED_STEP = BLOCK_ROWS + LANES };

#define UNROLLED _Pragma("GCC unroll 16")
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
typedef int32_t lanes __attribute__((vector_size(64)));
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (lanes){__VA_ARGS__})
#endif

INLINE int64_t parts_of(int64_t length, int64_t part) { return (length + part - 1) / part; }

/* Interleaving the halves of 16 vectors four times transposes them. */
INLINE void transpose(float *to, const float *from, int64_t step) {
  vector v[LANES], next[LANES];
  UNROLLED for (int i = 0; i < LANES; i++) v[i] = *(const vector *)(from + i * step);
  UNROLLED for (int round = 0; round < 4; round++) {
    UNROLLED for (int i = 0; i < 8; i++) {
      next[2 * i] = SHUFFLE(v[i], v[i + 8], 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
      next[2 * i + 1] =
          SHUFFLE(v[i], v[i + 8], 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    }
    UNROLLED for (int i = 0; i < LANES; i++) v[i] = next[i];
  }
  UNROLLED for (int i = 0; i < LANES; i++) *(vector *)(to + i * COLUMNS) = v[i];
}

/* Copies `depth` rows of `b` into panels of COLUMNS columns, filled up with zeros. */
static void pack(float *packed, Matrix b, int64_t depth, int64_t width) {
  for (int64_t j = 0; j < parts_of(width, COLUMNS) * COLUMNS; j += LANES) {
    float *to = packed + j / COLUMNS * COLUMNS * depth + j % COLUMNS;
    const float *from = b.data + j * b.column;
    int64_t k = 0;
    if (j + LANES <= width && b.column == 1)
      for (; k < depth; k++) *(vector *)(to + k * COLUMNS) = *(const vector *)(from + k * b.row);
    else if (j + LANES <= width && b.row == 1)
      for (; k + LANES <= depth; k += LANES) transpose(to + k * COLUMNS, from + k, b.column);
    for (; k < depth; k++)
      for (int i = 0; i < LANES; i++)
        to[k * COLUMNS + i] = j + i < width ? from[k * b.row + i * b.column] : 0;
  }
}

/* One tile: out = start + a b. `start` has rows like `out`, or one for all, or no data. */
static void tile(Matrix out, Matrix start, Matrix a, const vector *b, int64_t height,
                 int64_t width, int64_t depth) {
  vector sums[ROWS][VECTORS];
  const float *rows[ROWS];
  UNROLLED for (int i = 0; i < ROWS; i++) {
    rows[i] = a.data + least(i, height - 1) * a.row;
    UNROLLED for (int v = 0; v < VECTORS; v++) {
      sums[i][v] = (vector){0};
      __builtin_prefetch(out.data + i * out.row + v * LANES, 1);
    }
  }
  for (int64_t k = 0, at = 0; k < depth; k++, at += a.column, b += VECTORS)
    UNROLLED for (int i = 0; i < ROWS; i++)
      UNROLLED for (int v = 0; v < VECTORS; v++) sums[i][v] += rows[i][at] * b[v];
  if (height == ROWS && width == COLUMNS) {
    UNROLLED for (int i = 0; i < ROWS; i++)
      UNROLLED for (int v = 0; v < VECTORS; v++) {
        if (start.data) sums[i][v] += ((const vector *)(start.data + i * start.row))[v];
        ((vector *)(out.data + i * out.row))[v] = sums[i][v];
      }
    return;
  }
  float edge[ROWS][COLUMNS];
  UNROLLED for (int i = 0; i < ROWS; i++)
    UNROLLED for (int v = 0; v < VECTORS; v++) ((vector *)edge[i])[v] = sums[i][v];
  for (int64_t i = 0; i < height; i++) {
#pragma omp simd
    for (int64_t j = 0; j < width; j++)
      out.data[i * out.row + j] = edge[i][j] + (start.data ? start.data[i * start.row + j] : 0);
  }
}

INLINE Matrix from(Matrix m, int64_t batch, int64_t row, int64_t column) {
  if (m.data) m.data += batch * m.batch + row * m.row + column * m.column;
  return m;
}

static void block(Matrix out, Matrix start, Matrix a, Matrix b, int64_t height, int64_t width,
                  int64_t length, float *packed_b) {
  float *packed_a = packed_b + DEPTH * BLOCK_COLUMNS;
  int64_t step = parts_of(parts_of(length, parts_of(length, DEPTH)), LANES) * LANES;
  for (int64_t k = 0; k < length; k += step, start = out) {
    int64_t depth = least(step, length - k);
    pack(packed_b, from(b, 0, k, 0), depth, width);
    for (int64_t top = 0; top < height; top += BLOCK_ROWS) {
      int64_t rows = least(BLOCK_ROWS, height - top);
      Matrix strips = from(a, 0, top, k);
      if (a.row == 1 && a.column > PACKED_STEP) { /* Far-apart columns would evict each other. */
        for (int64_t j = 0; j < depth; j++)
          memcpy(packed_a + j * PACKED_STEP, strips.data + j * a.column, rows * sizeof(float));
        strips = (Matrix){packed_a, 0, 1, PACKED_STEP};
      }
      for (int64_t i = 0; i < rows; i += ROWS)
        for (int64_t j = 0; j < width; j += COLUMNS)
          tile(from(out, 0, top + i, j), from(start, 0, top + i, j), from(strips, 0, i, 0),
               (const vector *)(packed_b + j * depth), least(ROWS, rows - i),
               least(COLUMNS, width - j), depth);
    }
  }
}

typedef struct {
  Matrix out, start, a, b;
  int64_t count, height, width, length;
  int64_t across, down; /* Into how many blocks each matrix of the result is cut. */
} Matmul;

static int share(int64_t thread, int64_t team, const void *given) {
  const Matmul p = *(const Matmul *)given;
  float *packed = aligned_alloc(64, sizeof(float) * DEPTH * (BLOCK_COLUMNS + PACKED_STEP));
  if (!packed) return 1;
  int64_t panels = parts_of(p.width, COLUMNS), strips = parts_of(p.height, ROWS);
  int64_t parts = p.count * p.across * p.down;
  for (int64_t part = parts * thread / team; part < parts * (thread + 1) / team; part++) {
    int64_t n = part / (p.across * p.down), y = part / p.across % p.down, x = part % p.across;
    int64_t top = strips * y / p.down * ROWS, left = panels * x / p.across * COLUMNS;
    int64_t height = least(strips * (y + 1) / p.down * ROWS, p.height) - top;
    int64_t width = least(panels * (x + 1) / p.across * COLUMNS, p.width) - left;
    block(from(p.out, n, top, left), from(p.start, n, top, left), from(p.a, n, top, 0),
          from(p.b, n, 0, left), height, width, p.length, packed);
  }
  free(packed);
  return 0;
}

/* `given` holds a Matmul up to its length. Returns whether memory ran out. */
int matmul(int64_t threads, const char *given) {
  Matmul p;
  memcpy(&p, given, offsetof(Matmul, across));
  /* Threads share columns first, since each has to pack those that it reads. */
  int64_t panels = parts_of(p.width, COLUMNS), wanted = parts_of(threads, p.count);
  p.across = parts_of(p.width, BLOCK_COLUMNS);
  int64_t even = parts_of(p.across, wanted) * wanted;
  if (2 * even <= panels && (panels % even == 0 || panels >= 6 * even)) p.across = even;
  p.down = least(parts_of(p.height, ROWS), p.across % wanted ? wanted : 1);
  return in_parallel(share, &p, least(threads, p.count * p.across * p.down), threads);
}
