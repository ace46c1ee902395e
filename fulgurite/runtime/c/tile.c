/* The product of tiles of `real` numbers that are in cache. Each row of `b` and `out` is whole
   cache lines. As in a library's matmul, multiply-adds are fused, and each sum runs in order. */
#if defined(__AVX512F__)
enum { BYTES = 64, VECTORS = 4 };
#elif defined(__AVX__)
enum { BYTES = 32, VECTORS = 2 };
#elif defined(__aarch64__)
enum { BYTES = 16, VECTORS = 4 };
#else
enum { BYTES = 16, VECTORS = 2 };
#endif
enum { LANES = BYTES / sizeof(real), ROWS = 6 };

typedef real vector __attribute__((vector_size(BYTES), aligned(sizeof(real)), may_alias));
typedef struct { int64_t out_row, a_row, a_column, b_row, depth, adds; } Layout;

#define UNROLLED _Pragma("GCC unroll 8")

/* `rows` by `vectors` sums, which live in registers. */
INLINE void patch(real *out, const real *a, const real *b, Layout at, int rows, int vectors) {
  vector sums[ROWS][VECTORS];
  UNROLLED for (int i = 0; i < rows; i++)
    UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] = (vector){0};
  for (int64_t k = 0; k < at.depth; k++, a += at.a_column, b += at.b_row)
    UNROLLED for (int i = 0; i < rows; i++)
      UNROLLED for (int v = 0; v < vectors; v++)
        sums[i][v] += a[i * at.a_row] * ((const vector *)b)[v];
  UNROLLED for (int i = 0; i < rows; i++)
    UNROLLED for (int v = 0; v < vectors; v++) {
      vector *to = (vector *)(out + i * at.out_row) + v;
      if (at.adds) sums[i][v] += *to;
      *to = sums[i][v];
    }
}

INLINE void panel(real *out, const real *a, const real *b, Layout at, int64_t height, int vectors) {
  int64_t i = 0;
  /* Eight rows are two fours rather than a six and a two, whose sums would wait for each other. */
  for (; i + ROWS <= height && i + 8 != height; i += ROWS)
    patch(out + i * at.out_row, a + i * at.a_row, b, at, ROWS, vectors);
  for (; i + 4 <= height; i += 4) patch(out + i * at.out_row, a + i * at.a_row, b, at, 4, vectors);
  for (; i < height; i++) patch(out + i * at.out_row, a + i * at.a_row, b, at, 1, vectors);
}

void multiply(real *out, const real *a, const real *b, int64_t height, int64_t width, int64_t depth,
              int64_t out_row, int64_t a_row, int64_t a_column, int64_t b_row, int64_t adds) {
  Layout at = {out_row, a_row, a_column, b_row, depth, adds};
  int64_t j = 0;
  for (; j + VECTORS * LANES <= width; j += VECTORS * LANES)
    panel(out + j, a, b + j, at, height, VECTORS);
  if (VECTORS * BYTES > 64)
    for (; j < width; j += LANES) panel(out + j, a, b + j, at, height, 1);
}
