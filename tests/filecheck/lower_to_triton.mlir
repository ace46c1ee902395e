// RUN: ir-opt %s -p fuse,lower-to-triton | filecheck %s
// RUN: ir-opt %s -p 'fuse,lower{target=triton}' | filecheck %s
// RUN: ir-opt %s -p fuse,lower-to-triton --emit source | filecheck %s --check-prefix=SOURCE

!matrix = !torch.tensor<[s0, 512], f32, "cuda:0">
!row = !torch.tensor<[1, 512], f32, "cuda:0">

// CHECK: fusion.kernel(
// CHECK-SAME: fusion.target = "triton"

// Each program sums some of the rows, and a second kernel adds up their parts.
// SOURCE: def fused_exp_sum_0_0(in0, tmp0,
// SOURCE: for tile0 in range(
// SOURCE: libdevice.exp(
// SOURCE: tl.store(tmp0 +
// SOURCE: def fused_exp_sum_0_1(tmp0, out0,
// SOURCE: tl.store(out0 +
func.func @main(%x: !matrix) -> !row {
  %0 = prim.exp(%x) : !matrix
  %1 = prim.sum(%0, dims = [0]) : !row
  func.return %1 : !row
}
