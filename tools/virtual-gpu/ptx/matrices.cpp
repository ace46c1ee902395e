// The tensor cores, and the instructions that load and store their operands.
//
// A warp holds a matrix in blocks of 8 rows, of which each row is spread over four lanes.
// Products are exact and sums are rounded to nearest, in order. A device's sums differ in the last bits.
#include <algorithm>

#include "decoder.h"
#include "machine.h"
#include "numbers.h"

namespace ptx {
namespace {

// Matrices of 8 x 8 halves. Eight lanes give the addresses of each one's rows, and a lane holds two
// neighbours of a row. The variant says whether the matrices are transposed.
template <Access access>
void move_matrices(Warp& warp, const Instruction& in) {
  if (!converge(warp, ~0u)) return;
  const bool loads = access == Access::read;
  const Mask givers = (1ull << 8 * in.count) - 1;
  const Places rows = locate(warp, in, in.operands[loads ? in.count : 0], in.space, 16, access, givers);
  for (int matrix = 0; matrix < in.count; ++matrix) {
    auto element = [&](int lane, int half) -> uint16_t& {
      int row = lane / 4, column = lane % 4 * 2 + half;
      if (in.variant) std::swap(row, column);
      return ((uint16_t*)rows[8 * matrix + row])[column];
    };
    if (loads) {
      warp.write(in.operands[matrix], [&](int lane) { return element(lane, 0) | element(lane, 1) << 16; });
    } else {
      const uint64_t* values = warp.read(in.operands[1 + matrix]);
      each_lane(warp.mask, [&](int lane) { element(lane, 0) = values[lane], element(lane, 1) = values[lane] >> 16; });
    }
  }
}

// TF32 is a single whose last 13 bits are ignored.
struct Tensor {
  static float unpack(uint32_t bits) { return Single::unpack(bits & ~0x1fffu); }
};

// One warp's part of `d = a @ b + c`, where `a` and `b` have elements of the type `Stored`.
template <class Format, class Stored, class Sum>
struct Product {
  using Value = typename Sum::Value;
  static constexpr int per_register = sizeof(Stored) == 2 ? 2 : 1;
  static constexpr int most_rows = 16, most_depth = 16, most_columns = 256;

  int rows, columns, depth;
  Value a[most_rows][most_depth], b[most_depth][most_columns], d[most_rows][most_columns];

  // Calls `visit(position in a group of four lanes, group, value)` for each element of a register.
  static void each_element(Warp& warp, const Operand& operand, auto visit) {
    const uint64_t* values = warp.read(operand);
    for (int lane = 0; lane < warp_size; ++lane)
      for (int i = 0; i < per_register; ++i)
        visit(lane % 4 * per_register + i, lane / 4, Format::unpack(Stored(values[lane] >> 16 * i)));
  }

  // These return how many registers they have taken.
  int read_a(Warp& warp, const Operand* registers) {
    const int high = rows / 8, count = high * depth / (4 * per_register);
    for (int i = 0; i < count; ++i)
      each_element(warp, registers[i], [&](int k, int row, Value x) {
        a[i % high * 8 + row][i / high * 4 * per_register + k] = x;
      });
    return count;
  }

  int read_b(Warp& warp, const Operand* registers) {
    const int count = depth / (4 * per_register);
    for (int i = 0; i < count; ++i)
      each_element(warp, registers[i], [&](int k, int column, Value x) { b[i * 4 * per_register + k][column] = x; });
    return count;
  }

  int sums() const { return rows * columns / warp_size; }
  Value& sum(int i, int lane) { return d[i / 2 % 2 * 8 + lane / 4][i / 4 * 8 + lane % 4 * 2 + i % 2]; }

  // Without `c`, the sums start from zero.
  void finish(Warp& warp, const Operand* c, const Operand* results) {
    for (int i = 0; i < sums(); ++i)
      for (int lane = 0; lane < warp_size; ++lane) sum(i, lane) = c ? Sum::unpack(warp.read(c[i])[lane]) : 0;
    for (int row = 0; row < rows; ++row)
      for (int k = 0; k < depth; ++k)
        for (int column = 0; column < columns; ++column)
          d[row][column] = std::fma(a[row][k], b[k][column], d[row][column]);
    for (int i = 0; i < sums(); ++i) warp.write(results[i], [&](int lane) { return Sum::pack(sum(i, lane)); });
  }
};

// `mma`. The count is that of the results, and the variant is the depth.
template <class P>
void multiply(Warp& warp, const Instruction& in) {
  if (!converge(warp, ~0u)) return;
  P product;
  product.rows = 4 * in.count, product.columns = 8, product.depth = in.variant;
  const Operand* next = &in.operands[in.count];
  next += product.read_a(warp, next);
  next += product.read_b(warp, next);
  product.finish(warp, next, &in.operands[0]);
}

// Where a matrix lies in shared memory. It is made of blocks of 8 lines, each of `width` bytes. The
// lines run along the depth, or if the matrix is transposed, across it.
class Descriptor {
 public:
  Descriptor(Warp& warp, const Instruction& in, const Operand& operand, bool is_transposed)
      : warp_(warp), in_(in), is_transposed_(is_transposed) {
    const uint64_t bits = warp.uniform(operand);
    auto field = [&](int first) { return uint32_t(bits >> first & 0x3fff) << 4; };
    start_ = field(0), width_ = bits >> 62 ? 256 >> (bits >> 62) : 16;
    next_in_line_ = field(16), next_lines_ = field(32);
    if (is_transposed && width_ == 16) std::swap(next_in_line_, next_lines_);
    if (bits >> 49 & 7) warp.fail(Fault::trap, 0, in, "virtual GPU: cannot simulate a matrix's base offset");
  }

  // Calls `visit(position, k, bits)` for `count` rows of A or columns of B, from `first` on.
  template <class Stored>
  void each_element(int first, int count, int depth, auto visit) const {
    constexpr int together = 16 / sizeof(Stored);
    for (int position = 0; position < count; position += is_transposed_ ? together : 1)
      for (int k = 0; k < depth; k += is_transposed_ ? 1 : together) {
        const int line = is_transposed_ ? k : first + position, along = is_transposed_ ? first + position : k;
        const Stored* found = (Stored*)chunk(line, along * sizeof(Stored));
        for (int i = 0; i < together; ++i) visit(position + i * is_transposed_, k + i * !is_transposed_, found[i]);
      }
  }

 private:
  Warp& warp_;
  const Instruction& in_;
  bool is_transposed_;
  uint32_t start_, width_, next_in_line_, next_lines_;

  // Swizzling permutes chunks of 16 bytes, by the bits of their address that count in 128s.
  char* chunk(uint32_t line, uint32_t byte) const {
    const uint32_t address =
        start_ + line / 8 * next_lines_ + line % 8 * width_ + byte / width_ * next_in_line_ + byte % width_;
    return locate(warp_, in_, 0, shared_window + (address ^ (address >> 3 & (width_ - 16))), 16, Access::read);
  }
};

// `wgmma`, of which each of four warps computes 16 rows. It is complete at once.
// The count is that of the results, and the variant says whether A is in registers.
template <class Format, class Stored>
void multiply_in_group(Warp& warp, const Instruction& in) {
  if (!converge(warp, ~0u)) return;
  Product<Format, Stored, Single> product;
  product.rows = 16, product.columns = 2 * in.count, product.depth = 32 / sizeof(Stored);
  const Operand *a = &in.operands[in.count], *b = a + (in.variant ? product.read_a(warp, a) : 1);
  const bool adds = warp.lanes_where(b[1]) & 1, may_transpose = sizeof(Stored) == 2;
  const float sign = int32_t(warp.uniform(b[2])) * int32_t(warp.uniform(b[3]));
  if (!in.variant) {
    const int first = warp.registers[warpid].lane[0] % 4 * product.rows;
    Descriptor(warp, in, *a, may_transpose && warp.uniform(b[4]))
        .each_element<Stored>(first, product.rows, product.depth,
                              [&](int row, int k, Stored x) { product.a[row][k] = Format::unpack(x); });
  }
  Descriptor(warp, in, *b, may_transpose && warp.uniform(in.operands.back()))
      .each_element<Stored>(0, product.columns, product.depth,
                            [&](int column, int k, Stored x) { product.b[k][column] = sign * Format::unpack(x); });
  product.finish(warp, adds ? &in.operands[0] : nullptr, &in.operands[0]);
}

struct Shape {
  int rows = 0, columns = 0, depth = 0;
};

Shape take_shape(Decoder& d) {
  for (const std::string& modifier : d.statement.modifiers)
    if (Shape s; sscanf(modifier.c_str(), "m%dn%dk%d", &s.rows, &s.columns, &s.depth) == 3)
      return d.take(modifier), s;
  return {};
}

// Calls `visit(format, stored)` for floating-point operands whose products are summed as singles.
Handler with_operands(Decoder& d, auto visit) {
  if (d.types.empty() || d.types[0].kind != Type::ieee || d.types[0].bits != 32) return nullptr;
  if (d.take("tf32")) return visit(Tensor{}, uint32_t{});
  if (d.types.size() < 3 || !d.types[1].is_float() || d.types[1].bits != 16) return nullptr;
  return d.types[1].kind == Type::brain ? visit(Brain{}, uint16_t{}) : visit(Half{}, uint16_t{});
}

Handler decode_product(Decoder& d, Shape shape) {
  Instruction& in = d.instruction;
  in.count = shape.rows * shape.columns / warp_size, in.variant = shape.depth;
  if (!d.take("row") || !d.take("col") || shape.columns != 8 || shape.depth > 16 || d.types.empty()) return nullptr;
  if (d.types[0].bits == 64) return multiply<Product<Double, uint64_t, Double>>;
  if (shape.rows != 16) return nullptr;
  return with_operands(d, []<class F, class T>(F, T) -> Handler { return multiply<Product<F, T, Single>>; });
}

Handler decode_group_product(Decoder& d, Shape shape) {
  Instruction& in = d.instruction;
  if (d.choose({"fence", "commit_group", "wait_group"}) >= 0) return [](Warp&, const Instruction&) {};
  if (!d.take("mma_async")) return nullptr;
  in.count = shape.columns / 2, in.variant = d.statement.arguments.at(1).terms.size() > 1;
  return with_operands(d, []<class F, class T>(F, T) -> Handler { return multiply_in_group<F, T>; });
}

}  // namespace

Handler decode_matrix(Decoder& d) {
  Instruction& in = d.instruction;
  if (!d.take("sync") || !d.take("aligned")) return nullptr;
  if (d.is("mma")) return decode_product(d, take_shape(d));
  if (d.is("wgmma")) return decode_group_product(d, take_shape(d));
  if (!(d.is("ldmatrix") || d.is("stmatrix")) || !d.take("m8n8")) return nullptr;
  d.take_space();
  in.variant = d.take("trans");
  in.count = 1 << std::max(d.choose({"x1", "x2", "x4"}), 0);
  return d.is("ldmatrix") ? move_matrices<Access::read> : move_matrices<Access::write>;
}

}  // namespace ptx
