// RUN: ir-opt %s -p 'fuse,outline-kernels{target=c}' --check | filecheck %s

!x = !torch.tensor<[2, 8, 4, 4], f32, "cpu">
!w = !torch.tensor<[8, 8, 1, 1], f32, "cpu">
!v = !torch.tensor<[8], f32, "cpu">

// A convolution takes and gives its channels last, and so do the kernels around it.
// CHECK: fusion.launch(@fused_exp_0, [%x])
// CHECK: torch.result_strides = #torch.literal<{{..}}128, 1, 32, 8]]>
// CHECK: torch.aten.convolution.default
// CHECK: torch.strides = #torch.literal<{{..}}128, 1, 32, 8], [8, 1, 1, 1]]>
// CHECK: torch.result_strides = #torch.literal<{{..}}128, 1, 32, 8]]>

// The last kernel reshapes the vector itself, and returns to the caller's layout.
// CHECK-NOT: prim.reshape
// CHECK: fusion.launch(@fused_mul_0, [%{{.*}}, %scale])
// CHECK: torch.result_strides = #torch.literal<{{..}}128, 16, 4, 1]]>
// CHECK: func.return
func.func @main(%x: !x, %weight: !w, %scale: !v) -> !x {
  %0 = prim.exp(%x) : !x
  %1 = torch.aten.convolution.default(%0, %weight, none, [1, 1], [0, 0], [1, 1], false, [0, 0], 1) : !x
  %2 = prim.reshape(%scale, [8, 1, 1]) : !torch.tensor<[8, 1, 1], f32, "cpu">
  %3 = prim.broadcast(%2, [2, 8, 4, 4]) : !x
  %4 = prim.mul(%1, %3) : !x
  func.return %4 : !x
}
