// RUN: ir-opt %s -p fuse,lower-to-c | filecheck %s --check-prefixes=CHECK,C
// RUN: ir-opt %s -p 'fuse,lower{target=c}' | filecheck %s --check-prefixes=CHECK,C
// RUN: ir-opt %s -p fuse,lower-to-nvfuser | filecheck %s --check-prefixes=CHECK,NVFUSER
// RUN: ir-opt %s -p fuse,lower-to-c,lower-to-nvfuser | filecheck %s --check-prefixes=CHECK,C
// RUN: ir-opt %s -p fuse,lower-to-c --emit source | filecheck %s --check-prefix=C-SOURCE
// RUN: ir-opt %s -p fuse,lower-to-nvfuser --emit source | filecheck %s --check-prefix=PYTHON

!t = !torch.tensor<[s0, 8], f32, "cpu">

// A kernel takes its operand as it lies, and gives its result as the caller wants it.
// CHECK: fusion.launch(@fused_exp_sin_0, [%x])
// CHECK-SAME: torch.strides = #torch.literal<{{..}}1, s0]]>
// CHECK-SAME: torch.result_strides = #torch.literal<{{..}}8, 1]]>
// CHECK: fusion.kernel(@fused_exp_sin_0,
// C-SAME: fusion.target = "c"
// NVFUSER-SAME: fusion.target = "nvfuser"

// C-SOURCE: int fused_exp_sin
// PYTHON: FusionDefinition
// PYTHON: ops.exp(
// PYTHON: ops.sin(
func.func @main(%x: !t {torch.strides = #torch.literal<[1, s0]>}) -> !t {
  %0 = prim.exp(%x) : !t
  %1 = prim.sin(%0) : !t
  %2 = torch.result(%1, strides = [8, 1]) : !t
  func.return %2 : !t
}
