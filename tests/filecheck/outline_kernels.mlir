// RUN: ir-opt %s -p 'fuse,outline-kernels{target=c}' --check | filecheck %s
// RUN: ir-opt %s -p 'fuse,outline-kernels{target=c}' | ir-opt -p dce --check | filecheck %s

!t = !torch.tensor<[s0, s0], f32, "cpu">

// Equal regions share a kernel, unless their operands lie differently.
// CHECK: fusion.launch(@fused_exp_0, [%x])
// CHECK: fusion.launch(@fused_exp_0,
// CHECK: fusion.launch(@fused_exp_1,

// CHECK: fusion.kernel(@fused_exp_0, strides = {{..}}s0, 1]], result_strides = {{..}}s0, 1]])
// CHECK-SAME: fusion.target = "c"
// CHECK: prim.exp
// CHECK: fusion.kernel(@fused_exp_1, strides = {{..}}1, s0]]
// CHECK-NOT: fusion.kernel
func.func @main(%x: !t) -> !t {
  %0 = prim.exp(%x) : !t
  %1 = torch.aten.mm.default(%0, %x) : !t
  %2 = prim.exp(%1) : !t
  %3 = torch.aten.mm.default(%2, %x) : !t
  %4 = prim.permute(%3, [1, 0]) : !t
  %5 = prim.exp(%4) : !t
  func.return %5 : !t
}
