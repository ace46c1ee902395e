/* The product of matrices, on the processor's widest vectors. Every sum runs in float, in one order
   and on one thread, so the result does not depend on the number of threads. */
#include <stddef.h>
#include <string.h>

/* With WIDEN and NARROW defined, the matrices hold halves, and the result is rounded once. */
#ifdef WIDEN
typedef uint16_t element;
#else
typedef float element;
#define WIDEN
#define NARROW
#endif
enum { IS_HALF = sizeof(element) < sizeof(float) };

#if defined(__AVX512F__)
#define WIDEST 16
#elif defined(__AVX__)
#define WIDEST 8
#else
#define WIDEST 4
#endif
#ifndef LANES
#define LANES WIDEST
#endif

/* A tile of the result lives in registers, a strip of `a` in the first cache, and a block of `b`
   in the second. LOW and HIGH interleave the halves of two vectors. */
#if LANES == 16
enum { VECTORS = 4, BLOCK_ROWS = 96, BLOCK_COLUMNS = 512 };
#define LOW 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define HIGH 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#elif LANES == 8
enum { VECTORS = 2, BLOCK_ROWS = 48, BLOCK_COLUMNS = 256 };
#define LOW 0, 8, 1, 9, 2, 10, 3, 11
#define HIGH 4, 12, 5, 13, 6, 14, 7, 15
#else
enum { VECTORS = 2, BLOCK_ROWS = 48, BLOCK_COLUMNS = 256 };
#define LOW 0, 4, 1, 5
#define HIGH 2, 6, 3, 7
#endif
enum { ROWS = 6, COLUMNS = LANES * VECTORS, DEPTH = 256, STRIP = ROWS * DEPTH + 16 };
/* A result of halves is summed in this many rows of floats at a time. */
enum { HELD_ROWS = 6 * 96 };
/* Up to this many rows, reading `b` is most of the work, and packing it would double that. */
enum { FEW_ROWS = 6, THIN_COLUMNS = 4096 };
/* Up to this many, as in a small batch, transposing `b` would take a sixth of the time or more. */
enum { SOME_ROWS = 64 };

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef int32_t lanes __attribute__((vector_size(4 * LANES)));
typedef struct { element *data; int64_t batch, row, column; } Matrix; /* With its strides. */
typedef struct { float *data; int64_t row, column; } Floats;
typedef struct {
  float b[DEPTH * BLOCK_COLUMNS], a[BLOCK_ROWS / ROWS * STRIP];
  float sums[IS_HALF ? HELD_ROWS * BLOCK_COLUMNS : 1];
} Scratch;

#define UNROLLED _Pragma("GCC unroll 16")
#define SIMD _Pragma("omp simd")
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (lanes){__VA_ARGS__})
#endif

/* Left alone, gcc reorders a tile's arithmetic until the sums spill, which halves the speed. */
#if defined(__x86_64__) && defined(__FMA__) && LANES <= WIDEST
#define ADD_PRODUCT(sum, a, b) \
  __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#else
#define ADD_PRODUCT(sum, a, b) sum += (a) * (b)
#endif

INLINE int64_t parts_of(int64_t length, int64_t part) { return (length + part - 1) / part; }

INLINE Matrix from(Matrix m, int64_t batch, int64_t row, int64_t column) {
  if (m.data) m.data += batch * m.batch + row * m.row + column * m.column;
  return m;
}

INLINE Floats floats(Matrix m) { return (Floats){(float *)m.data, m.row, m.column}; }

INLINE Floats at(Floats m, int64_t row, int64_t column) {
  if (m.data) m.data += row * m.row + column;
  return m;
}

INLINE void widen(float *restrict to, const element *restrict from, int64_t count) {
  if (IS_HALF) {
    SIMD for (int64_t i = 0; i < count; i++) to[i] = WIDEN(from[i]);
  } else {
    memcpy(to, from, count * sizeof(float));
  }
}

INLINE vector load(const element *from) {
  if (!IS_HALF) return *(const vector *)from;
  union { lanes wide; int32_t bits[LANES]; } in;
  union { vector wide; float floats[LANES]; } out;
  in.wide = __builtin_convertvector(*(const halves *)from, lanes);
  SIMD for (int i = 0; i < LANES; i++) out.floats[i] = WIDEN(in.bits[i]);
  return out.wide;
}

/* Interleaving the halves of 2^n vectors n times transposes them. */
INLINE void transpose(float *to, const element *from, int64_t step) {
  vector v[LANES], next[LANES];
  UNROLLED for (int i = 0; i < LANES; i++) v[i] = load(from + i * step);
  UNROLLED for (int round = 1; round < LANES; round *= 2) {
    UNROLLED for (int i = 0; i < LANES / 2; i++) {
      next[2 * i] = SHUFFLE(v[i], v[i + LANES / 2], LOW);
      next[2 * i + 1] = SHUFFLE(v[i], v[i + LANES / 2], HIGH);
    }
    UNROLLED for (int i = 0; i < LANES; i++) v[i] = next[i];
  }
  UNROLLED for (int i = 0; i < LANES; i++) *(vector *)(to + i * COLUMNS) = v[i];
}

/* Copies `depth` rows of `b` into panels of COLUMNS columns, filled up with zeros. */
NEST void pack_b(float *packed, Matrix b, int64_t depth, int64_t width) {
  int64_t whole = b.column == 1 ? width / COLUMNS * COLUMNS : 0;
  /* The processor fetches ahead along a few rows, but not down a column. */
  for (int64_t top = 0; top < depth; top += 8)
    for (int64_t j = 0; j < whole; j += COLUMNS)
      for (int64_t k = top; k < least(top + 8, depth); k++)
        UNROLLED for (int v = 0; v < COLUMNS; v += LANES)
          *(vector *)(packed + j * depth + k * COLUMNS + v) = load(b.data + k * b.row + j + v);
  for (int64_t j = whole; j < parts_of(width, COLUMNS) * COLUMNS; j += LANES) {
    float *to = packed + j / COLUMNS * COLUMNS * depth + j % COLUMNS;
    const element *from = b.data + j * b.column;
    int64_t k = 0;
    if (j + LANES <= width && b.column == 1)
      for (; k < depth; k++) *(vector *)(to + k * COLUMNS) = load(from + k * b.row);
    else if (j + LANES <= width && b.row == 1)
      for (; k + LANES <= depth; k += LANES) transpose(to + k * COLUMNS, from + k, b.column);
    for (; k < depth; k++) {
      *(vector *)(to + k * COLUMNS) = (vector){0};
      for (int i = 0; i < least(LANES, width - j); i++)
        to[k * COLUMNS + i] = WIDEN(from[k * b.row + i * b.column]);
    }
  }
}

/* Copies `a` into strips of ROWS rows, each in the order in which `a` has it. Gives the first. */
NEST Floats pack_a(float *packed, Matrix a, int64_t rows, int64_t depth) {
  if (a.column == 1) {
    for (int64_t i = 0; i < rows; i++)
      widen(packed + i / ROWS * STRIP + i % ROWS * DEPTH, a.data + i * a.row, depth);
    return (Floats){packed, DEPTH, 1};
  }
  for (int64_t k = 0; k < depth; k++) {
    const element *from = a.data + k * a.column;
    float *to = packed + k * ROWS;
    int64_t i = 0;
    if (a.row == 1) { /* What a copy of eight writes too much, the next column overwrites. */
      for (; i + 8 <= rows; i += ROWS, to += STRIP) widen(to, from + i, 8);
      for (; i + ROWS <= rows; i += ROWS, to += STRIP) widen(to, from + i, ROWS);
    }
    for (; i < rows; i++) packed[i / ROWS * STRIP + k * ROWS + i % ROWS] = WIDEN(from[i * a.row]);
    for (; i % ROWS; i++) packed[i / ROWS * STRIP + k * ROWS + i % ROWS] = 0;
  }
  return (Floats){packed, 1, ROWS};
}

INLINE void add_outer_product(vector sums[ROWS][VECTORS], const float *rows[ROWS], int64_t at,
                              const vector *b) {
  vector row[VECTORS];
  UNROLLED for (int v = 0; v < VECTORS; v++) row[v] = b[v];
  UNROLLED for (int i = 0; i < ROWS; i++) {
    vector factor = rows[i][at] - (vector){0};
    UNROLLED for (int v = 0; v < VECTORS; v++) ADD_PRODUCT(sums[i][v], factor, row[v]);
  }
}

/* Whole tiles side by side: out = start + a b. `start` has rows like `out`, or one for all, or no
   data. With a constant `step` along the `rows` of `a`, the inner loop only loads and multiplies. */
INLINE void tiles_by(int64_t step, Floats out, Floats start, const float *rows[ROWS],
                     const vector *b, int64_t count, int64_t depth) {
  for (int64_t j = 0; j < count * COLUMNS; j += COLUMNS) {
    vector sums[ROWS][VECTORS];
    UNROLLED for (int i = 0; i < ROWS; i++)
      UNROLLED for (int v = 0; v < VECTORS; v++) {
        sums[i][v] = (vector){0};
        if (v * LANES % 16 == 0) __builtin_prefetch(out.data + i * out.row + j + v * LANES, 1);
      }
    int64_t k = 0;
    for (; k + 4 <= depth; k += 4, b += 4 * VECTORS)
      UNROLLED for (int64_t u = 0; u < 4; u++)
        add_outer_product(sums, rows, (k + u) * step, b + u * VECTORS);
    for (; k < depth; k++, b += VECTORS) add_outer_product(sums, rows, k * step, b);
    float *to = out.data + j;
    const float *from = start.data + j;
    if (start.data)
      UNROLLED for (int i = 0; i < ROWS; i++, from += start.row)
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[i][v] += ((const vector *)from)[v];
    UNROLLED for (int i = 0; i < ROWS; i++, to += out.row)
      UNROLLED for (int v = 0; v < VECTORS; v++) ((vector *)to)[v] = sums[i][v];
  }
}

NEST void tiles_of_rows(Floats out, Floats start, Floats a, int64_t height, const float *b,
                        int64_t count, int64_t depth) {
  const float *rows[ROWS];
  UNROLLED for (int i = 0; i < ROWS; i++) rows[i] = a.data + least(i, height - 1) * a.row;
  tiles_by(1, out, start, rows, (const vector *)b, count, depth);
}

/* `pack_a` has filled the strip up to ROWS rows. */
NEST void tiles_of_columns(Floats out, Floats start, Floats a, int64_t height, const float *b,
                           int64_t count, int64_t depth) {
  const float *rows[ROWS];
  UNROLLED for (int i = 0; i < ROWS; i++) rows[i] = a.data + i;
  tiles_by(ROWS, out, start, rows, (const vector *)b, count, depth);
}

/* Up to ROWS rows of the result. A tile that the result ends in is first computed apart. */
INLINE void strip(Floats out, Floats start, Floats a, const float *b, int64_t height, int64_t width,
                  int64_t depth) {
  __typeof__(&tiles_of_rows) tiles = a.column == 1 ? tiles_of_rows : tiles_of_columns;
  int64_t whole = height == ROWS ? width / COLUMNS : 0;
  tiles(out, start, a, height, b, whole, depth);
  for (int64_t left = whole * COLUMNS; left < width; left += COLUMNS) {
    float edge[ROWS][COLUMNS];
    tiles((Floats){edge[0], COLUMNS}, (Floats){0}, a, height, b + left * depth, 1, depth);
    for (int64_t i = 0; i < height; i++) {
      float *to = at(out, i, left).data, *from = at(start, i, left).data;
      SIMD for (int64_t j = 0; j < least(COLUMNS, width - left); j++)
        to[j] = from ? edge[i][j] + from[j] : edge[i][j];
    }
  }
}

/* Up to BLOCK_COLUMNS columns of the result. */
NEST void block(Floats out, Floats start, Matrix a, Matrix b, int64_t height, int64_t width,
                int64_t length, Scratch *scratch) {
  int64_t step = parts_of(parts_of(length, parts_of(length, DEPTH)), LANES) * LANES;
  int is_read_in_place = a.column == 1 && !IS_HALF;
  for (int64_t k = 0; k < length; k += step, start = out) {
    int64_t depth = least(step, length - k);
    pack_b(scratch->b, from(b, 0, k, 0), depth, width);
    for (int64_t top = 0; top < height; top += BLOCK_ROWS) {
      int64_t rows = least(BLOCK_ROWS, height - top);
      Matrix part = from(a, 0, top, k);
      Floats packed = is_read_in_place ? floats(part) : pack_a(scratch->a, part, rows, depth);
      for (int64_t i = 0; i < rows; i += ROWS) {
        strip(at(out, top + i, 0), at(start, top + i, 0), packed, scratch->b, least(ROWS, rows - i),
              width, depth);
        packed.data += is_read_in_place ? ROWS * a.row : STRIP;
      }
    }
  }
}

/* For some rows, where `b` has contiguous columns: the transposed product, which packs only `a`. */
NEST void block_transposed(Floats out, Floats start, Matrix a, Floats b, int64_t height,
                           int64_t width, int64_t length, Scratch *scratch) {
  enum { MOST = DEPTH * BLOCK_COLUMNS / SOME_ROWS };
  int64_t step = parts_of(length, parts_of(length, MOST));
  for (int64_t k = 0; k < length; k += step, start = out) {
    int64_t depth = least(step, length - k);
    pack_b(scratch->b, (Matrix){a.data + k * a.column, 0, a.column, a.row}, depth, height);
    for (int64_t j = 0; j < width; j += ROWS) {
      float sums[ROWS][SOME_ROWS];
      int64_t count = least(ROWS, width - j);
      tiles_of_rows((Floats){sums[0], SOME_ROWS}, (Floats){0},
                    (Floats){b.data + k + j * b.column, b.column}, count, scratch->b,
                    parts_of(height, COLUMNS), depth);
      for (int64_t i = 0; i < height; i++) {
        float *to = at(out, i, j).data, *from = at(start, i, j).data;
        UNROLLED for (int u = 0; u < ROWS; u++)
          if (u < count) to[u] = from ? sums[u][i] + from[u] : sums[u][i];
      }
    }
  }
}

/* For a few rows, where `b` has contiguous rows: adds multiples of those to `sums`. */
NEST void add_rows(Floats sums, Matrix a, Matrix b, int64_t height, int64_t width, int64_t length) {
  enum { AT_ONCE = 8 };
  int64_t k = 0;
  for (; k + AT_ONCE <= length; k += AT_ONCE)
    for (int64_t i = 0; i < height; i++) {
      float factors[AT_ONCE], *to = sums.data + i * sums.row;
      const element *row = b.data + k * b.row;
      UNROLLED for (int u = 0; u < AT_ONCE; u++) factors[u] = WIDEN(from(a, 0, i, k + u).data[0]);
      SIMD for (int64_t j = 0; j < width; j++) {
        float sum = factors[0] * WIDEN(row[j]);
        UNROLLED for (int u = 1; u < AT_ONCE; u++)
          sum = MUL_ADD(factors[u], WIDEN(row[u * b.row + j]), sum);
        to[j] += sum;
      }
    }
  for (; k < length; k++)
    for (int64_t i = 0; i < height; i++)
      for (int64_t j = 0; j < width; j++) {
        float factor = WIDEN(from(a, 0, i, k).data[0]), *to = at(sums, i, j).data;
        *to = MUL_ADD(factor, WIDEN(b.data[k * b.row + j]), *to);
      }
}

/* For a few rows, where `b` has contiguous columns: adds dot products to `sums`. */
NEST void add_dots(Floats sums, Matrix a, Matrix b, int64_t height, int64_t width, int64_t length) {
  /* Later rows find their columns in the cache, so all of them share in fetching the next ones. */
  int64_t pace = LANES * LANES / height / 2;
  for (int64_t j = 0; j < width; j += LANES)
    for (int64_t i = 0; i < height; i++) {
      const element *row = a.data + i * a.row, *columns[LANES];
      const element *next = b.data + (j + LANES) * b.column + LANES * length * i / height;
      vector dots[LANES];
      UNROLLED for (int u = 0; u < LANES; u++)
        columns[u] = b.data + least(j + u, width - 1) * b.column, dots[u] = (vector){0};
      int64_t k = 0;
      for (; k + LANES <= length; k += LANES) {
        vector factor = load(row + k);
        if (IS_HALF || height > 1)
          UNROLLED for (int u = 0; u < 2; u++, next += pace) __builtin_prefetch(next, 0, 2);
        UNROLLED for (int u = 0; u < LANES; u++) ADD_PRODUCT(dots[u], factor, load(columns[u] + k));
      }
      /* Each round halves the vectors, and leaves the sum of `dots[u]` in lane `u` of the last. */
      UNROLLED for (int half = LANES / 2; half; half /= 2)
        UNROLLED for (int u = 0; u < half; u++)
          dots[u] = SHUFFLE(dots[u], dots[u + half], LOW) + SHUFFLE(dots[u], dots[u + half], HIGH);
      vector found = dots[0];
      for (int u = 0; u < least(LANES, width - j); u++) {
        float sum = found[u];
        for (int64_t rest = k; rest < length; rest++)
          sum = MUL_ADD(WIDEN(row[rest]), WIDEN(b.data[(j + u) * b.column + rest]), sum);
        sums.data[i * sums.row + j + u] += sum;
      }
    }
}

typedef struct {
  Matrix out, start, a, b;
  int64_t count, height, width, length;
  int64_t across, down; /* Into how many parts each matrix of the result is cut. */
} Matmul;

INLINE int is_thin(const Matmul *p) {
  return p->height <= FEW_ROWS && (p->b.column == 1 || (p->b.row == 1 && p->a.column == 1));
}

/* Whether it pays to transpose `a` and the result in place of `b`, which costs as much as 12 rows.
   The rows are then filled up to whole panels. */
INLINE int is_transposed(const Matmul *p) {
  int moves_less = 2 * p->height * (p->width + p->length) <= p->width * p->length;
  int fits = p->b.row == 1 && parts_of(p->height, COLUMNS) * COLUMNS <= p->height + 12;
  return !IS_HALF && p->height <= SOME_ROWS && fits && moves_less;
}

/* Sums a part of the result in floats of its own, and then rounds it. */
NEST void through_scratch(const Matmul *p, Matrix out, Matrix start, Matrix a, Matrix b,
                          int64_t height, int64_t width, Scratch *scratch) {
  Floats sums = is_thin(p) ? (Floats){scratch->b, THIN_COLUMNS + 16} /* Nothing is packed. */
                           : (Floats){scratch->sums, BLOCK_COLUMNS};
  for (int64_t i = 0; i < height; i++)
    if (start.data)
      widen(at(sums, i, 0).data, from(start, 0, i, 0).data, width);
    else if (is_thin(p))
      memset(at(sums, i, 0).data, 0, width * sizeof(float));
  if (is_thin(p))
    (b.column == 1 ? add_rows : add_dots)(sums, a, b, height, width, p->length);
  else
    block(sums, start.data ? sums : (Floats){0}, a, b, height, width, p->length, scratch);
  for (int64_t i = 0; i < height; i++)
    SIMD for (int64_t j = 0; j < width; j++)
      out.data[i * out.row + j] = NARROW(sums.data[i * sums.row + j]);
}

static int share(int64_t thread, int64_t team, const void *given) {
  const Matmul *p = given;
  OWNED Scratch *scratch = allocate(1, sizeof(Scratch));
  if (!scratch) return 1;
  int64_t panels = parts_of(p->width, COLUMNS), strips = parts_of(p->height, ROWS);
  int64_t parts = p->count * p->across * p->down;
  for (int64_t part = parts * thread / team; part < parts * (thread + 1) / team; part++) {
    int64_t n = part / (p->across * p->down), y = part / p->across % p->down, x = part % p->across;
    int64_t first = panels * x / p->across, mine = panels * (x + 1) / p->across - first;
    int64_t bottom = least(strips * (y + 1) / p->down * ROWS, p->height);
    int64_t most = is_thin(p) || is_transposed(p) ? THIN_COLUMNS : BLOCK_COLUMNS;
    int64_t blocks = parts_of(mine * COLUMNS, most);
    for (int64_t column = 0; column < blocks; column++) {
      int64_t left = (first + mine * column / blocks) * COLUMNS;
      int64_t width = least((first + mine * (column + 1) / blocks) * COLUMNS, p->width) - left;
      for (int64_t top = strips * y / p->down * ROWS, height; top < bottom; top += height) {
        height = IS_HALF ? least(HELD_ROWS, bottom - top) : bottom - top;
        Matrix out = from(p->out, n, top, left), start = from(p->start, n, top, left);
        Matrix a = from(p->a, n, top, 0), b = from(p->b, n, 0, left);
        if (IS_HALF || is_thin(p))
          through_scratch(p, out, start, a, b, height, width, scratch);
        else if (is_transposed(p))
          block_transposed(floats(out), floats(start), a, floats(b), height, width, p->length,
                           scratch);
        else
          block(floats(out), floats(start), a, b, height, width, p->length, scratch);
      }
    }
  }
  return 0;
}

/* The time of the slowest thread. Besides its products, each packs what it reads: an element costs
   about as much as 20 products, or 4 if it is only fetched. */
INLINE int64_t time_of(const Matmul *p, int64_t across, int64_t down, int64_t threads) {
  int64_t height = parts_of(parts_of(p->height, ROWS), down) * ROWS;
  int64_t width = parts_of(parts_of(p->width, COLUMNS), across) * COLUMNS;
  int64_t of_a = (p->a.column == 1 ? 4 : 20) * height * parts_of(width, BLOCK_COLUMNS);
  return parts_of(p->count * across * down, threads) * (height * width + 20 * width + of_a);
}

/* `given` holds a Matmul up to its length. Returns whether memory ran out. */
int matmul(int64_t threads, const char *given) {
  Matmul p = {.across = 1, .down = 1};
  memcpy(&p, given, offsetof(Matmul, across));
  for (int64_t down = 1; down <= least(threads, parts_of(p.height, ROWS)); down++) {
    int64_t across = least(threads / down, parts_of(p.width, COLUMNS));
    if (time_of(&p, across, down, threads) < time_of(&p, p.across, p.down, threads))
      p.across = across, p.down = down;
  }
  return in_parallel(share, &p, least(threads, p.count * p.across * p.down), threads);
}
