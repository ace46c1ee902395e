/* What generated kernels build on. Every function is free of branches, so that loops vectorize. */
#include <stddef.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline, unused))
#define NEST static __attribute__((noinline, unused))

/* What we use of stdlib.h and math.h. Reading those takes a quarter of a small kernel's build. */
void *aligned_alloc(size_t, size_t), free(void *);
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define UNARY(name) float name##f(float); double name(double);
#define BINARY(name) float name##f(float, float); double name(double, double);
UNARY(sqrt) UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(nearbyint)
BINARY(copysign) BINARY(fmod)

/* glibc has vector versions of the rest. */
#if defined(__x86_64__) && defined(__GLIBC__) && __GLIBC_MINOR__ >= 35 && !defined(__clang__)
#define VECTORIZED __attribute__((simd("notinbranch")))
#undef UNARY
#undef BINARY
#define UNARY(name) VECTORIZED float name##f(float); VECTORIZED double name(double);
#define BINARY(name) VECTORIZED float name##f(float, float); VECTORIZED double name(double, double);
#endif
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p) UNARY(erf)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(sinh) UNARY(cosh) UNARY(tanh) BINARY(pow) BINARY(atan2)

#if defined(__FP_FAST_FMAF) || defined(__aarch64__)
#define MUL_ADD(a, b, c) __builtin_fmaf(a, b, c)
#else
#define MUL_ADD(a, b, c) ((a) * (b) + (c))
#endif

INLINE uint32_t bits_of_f32(float x) { union { float f; uint32_t u; } v = {.f = x}; return v.u; }
INLINE float f32_of_bits(uint32_t x) { union { float f; uint32_t u; } v = {.u = x}; return v.f; }
INLINE uint64_t bits_of_f64(double x) { union { double f; uint64_t u; } v = {.f = x}; return v.u; }
INLINE double f64_of_bits(uint64_t x) { union { double f; uint64_t u; } v = {.u = x}; return v.f; }

/* Half-precision values travel as their bits. Narrowing rounds to nearest, ties to even. */
INLINE float from_bf16(uint32_t half) { return f32_of_bits(half << 16); }

INLINE uint32_t to_bf16(float x) {
  uint32_t bits = bits_of_f32(x);
  return x != x ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

INLINE float from_f16(uint32_t half) {
  uint32_t size = half & 0x7fff;
  uint32_t rebased = (size << 13) + (size >= 0x7c00 ? 224u << 23 : 112u << 23);
  uint32_t subnormal = bits_of_f32((float)(int32_t)size * 0x1p-24f);
  return f32_of_bits((half & 0x8000) << 16 | (size < 0x400 ? subnormal : rebased));
}

INLINE uint32_t to_f16(float x) {
  uint32_t size = bits_of_f32(x) & 0x7fffffff;
  uint32_t normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  /* The last bit of a float near 0.5 is worth 2^-24, so the addition does the rounding. */
  uint32_t subnormal = bits_of_f32(fabsf(x) + 0.5f) - bits_of_f32(0.5f);
  uint32_t half = size < 113u << 23 ? subnormal : size < 143u << 23 ? normal : 0x7c00u;
  return (bits_of_f32(x) >> 16 & 0x8000) | (x != x ? 0x7e00u : half);
}

/* Bounds on the bits of a float, which also catch NaN. Of a chain of conditions on floats, gcc
   would compute every path. */
INLINE float at_most(float x, float positive) {
  int32_t bits = bits_of_f32(x), bound = bits_of_f32(positive);
  return f32_of_bits(bits < bound ? bits : bound);
}

INLINE float at_least(float x, float negative) {
  uint32_t bits = bits_of_f32(x), bound = bits_of_f32(negative);
  return f32_of_bits(bits < bound ? bits : bound);
}

INLINE float times_power_of_2(float x, uint32_t power) {
  return f32_of_bits(bits_of_f32(x) + (power << 23));
}

/* 2 to the power of x * scale, far from overflow and underflow. A loop waits for its longest chain
   of operations, so here and below, polynomials are summed in pairs of terms. */
INLINE float exp2_of_moderate(float x, float scale) {
  float shifted = MUL_ADD(x, scale, 0x1.8p23f), r = MUL_ADD(x, scale, 0x1.8p23f - shifted);
  float s = r * r, p = MUL_ADD(1.535336196e-4f, s, MUL_ADD(1.339887502e-3f, r, 9.618436918e-3f));
  p = MUL_ADD(p, s, MUL_ADD(5.550332367e-2f, r, 2.402264774e-1f));
  return times_power_of_2(MUL_ADD(p, s, MUL_ADD(6.931471825e-1f, r, 1.0f)), bits_of_f32(shifted));
}

/* The three functions that training spends its time in, inline and within 2 units in the last
   place. The polynomials are minimax fits. The library's exp is slow on masked scores of -inf. */
INLINE float exp_f32(float x) {
  float bounded = at_least(at_most(x, 89.0f), -104.0f);
  float shifted = MUL_ADD(bounded, 1.44269504f, 0x1.8p23f), turns = shifted - 0x1.8p23f;
  float r = MUL_ADD(turns, 2.12194440e-4f, MUL_ADD(turns, -0.693359375f, bounded));
  float s = r * r, p = MUL_ADD(1.381459986e-3f, s, MUL_ADD(8.368715412e-3f, r, 4.166838793e-2f));
  p = MUL_ADD(MUL_ADD(p, s, MUL_ADD(1.666652064e-1f, r, 4.999999345e-1f)), s, r) + 1.0f;
  uint32_t power = bits_of_f32(shifted); /* Of 2, in the low bits. */
  /* Scaling in two steps reaches subnormal results and infinity. A factor of zero spares the
     processor an underflow, which is slow. One of all ones is a NaN. */
  uint32_t rest = (power - (power >> 1) + 127) << 23 & -(uint32_t)(x > -104.0f);
  return times_power_of_2(p, power >> 1) * f32_of_bits(rest | -(uint32_t)(x != x));
}

INLINE float tanh_f32(float x) {
  float size = fabsf(x), s = size * size;
  float p = MUL_ADD(MUL_ADD(-5.717036561e-3f, s, 2.065057900e-2f), s, -5.374349526e-2f);
  p = MUL_ADD(MUL_ADD(p, s, 1.333149125e-1f), s, -3.333328392e-1f);
  float large = 1.0f - 2.0f / (exp2_of_moderate(at_most(size, 10.0f), 2.88539008f) + 1.0f);
  return copysignf(size >= 0.625f ? large : MUL_ADD(p * s, size, size), x);
}

INLINE float erf_f32(float x) {
  float size = fabsf(x), s = size * size, b = at_most(size, 4.0f);
  float p = MUL_ADD(MUL_ADD(7.889119533e-5f, s, -8.020841280e-4f), s, 5.189535339e-3f);
  p = MUL_ADD(MUL_ADD(p, s, -2.685444459e-2f), s, 1.128360018e-1f);
  p = MUL_ADD(MUL_ADD(p, s, -3.761262714e-1f), s, 1.283791659e-1f);
  float t = b * b, high = MUL_ADD(-2.168684996e-5f, b, 4.413363772e-4f);
  high = MUL_ADD(high, t, MUL_ADD(-4.204561875e-3f, b, 2.520825674e-2f));
  float low = MUL_ADD(-1.084185773e-1f, b, -6.332198931e-1f);
  low = MUL_ADD(low, t, MUL_ADD(-1.129578424f, b, 1.880402308e-4f));
  float large = 1.0f - exp2_of_moderate(MUL_ADD(high, t * t, low), 1.44269504f);
  return copysignf(size >= 1.0f ? large : MUL_ADD(p, size, size), x);
}

/* Integers that sort as floats do, with NaN at `nan`. Compilers vectorize the maximum of
   integers, but that of floats only where they may ignore NaN. */
#define SORT_KEYS(name, real, integer, largest)                                          \
  INLINE integer flip_##name(integer bits) { return bits < 0 ? bits ^ largest : bits; }  \
  INLINE integer key_of_##name(real x, integer nan) {                                    \
    return x != x ? nan : flip_##name((integer)bits_of_##name(x));                       \
  }                                                                                      \
  INLINE real name##_of_key(integer key) { return name##_of_bits(flip_##name(key)); }
SORT_KEYS(f32, float, int32_t, INT32_MAX)
SORT_KEYS(f64, double, int64_t, INT64_MAX)

/* As prim.uniform. */
INLINE float uniform(uint64_t seed, uint64_t number) {
  uint64_t bits = seed + number * 0x9e3779b97f4a7c15u;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9u;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111ebu;
  return (float)(int32_t)(bits >> 40) * 0x1p-24f;
}

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

/* Never faults, wherever it points. */
INLINE void prefetch(const void *start, int bytes) {
  for (int at = 0; at < bytes; at += 64) __builtin_prefetch((const char *)start + at, 0, 2);
}

/* How many threads to use for `work` elements in `parts` parts. */
INLINE int64_t team_size(int64_t threads, int64_t parts, int64_t work, int64_t least_work) {
  return parts ? least(least(work / least_work + 1, parts), threads) : 1;
}

/* A variable that is OWNED frees its memory at the end of its block. */
#define OWNED __attribute__((cleanup(release)))
INLINE void release(void *variable) { free(*(void **)variable); }
INLINE void *allocate(size_t size, int64_t count) {
  return aligned_alloc(64, size * ((count + 63) / 64 * 64));
}

/* PyTorch's own OpenMP runtime, which the loader fills in. A second runtime, such as the one that
   clang would link, has threads of its own, and the two would spin on each other's cores. */
struct {
  void (*start_team)(void (*)(void *), void *, unsigned, unsigned);
  int (*thread)(void), (*threads)(void);
} fulgurite_openmp;

/* `multiply` of tile.c, which is compiled once. The loader fills these in too. */
#define MULTIPLY(real)                                                                        \
  void (*multiply_##real)(real *, const real *, const real *, int64_t, int64_t, int64_t, int64_t, \
                          int64_t, int64_t, int64_t, int64_t);
MULTIPLY(float) MULTIPLY(double)

/* One of the packed arguments of a kernel. */
typedef union { void *P; int64_t q; double d; } Word;

typedef int Share(int64_t thread, int64_t team, const void *given);
typedef struct { Share *share; const void *given; int64_t team; int status; } Job;

static void do_shares(void *pointer) {
  Job *job = pointer;
  for (int64_t at = fulgurite_openmp.thread(); at < job->team; at += fulgurite_openmp.threads()) {
    int status = job->share(at, job->team, job->given);
    if (status) __atomic_fetch_or(&job->status, status, __ATOMIC_RELAXED);
  }
}

/* Runs `team` shares, and combines what they return. It starts all of `threads` even so: for a
   smaller team, OpenMP would end its idle threads, and have to start them again later. */
NEST int in_parallel(Share *share, const void *given, int64_t team, int64_t threads) {
  Job job = {share, given, team, 0};
  if (team > 1 && fulgurite_openmp.start_team)
    fulgurite_openmp.start_team(do_shares, &job, threads, 0);
  else
    for (int64_t at = 0; at < team; at++) job.status |= share(at, team, given);
  return job.status;
}
